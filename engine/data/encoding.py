"""From rows to token ids: examples to train on, and prompts to answer."""

from bisect import bisect_left, bisect_right
from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np

from engine.data.examples import Example
from engine.data.rows import Completion, Conversation, Row, Text, TokenRow
from engine.data.template import ChatTemplate
from engine.data.tokenizer import Tokenizer
from engine.errors import InputError
from engine.formats.tokenizer import SavedTokenizer

TOKENIZER_ENTRY_BYTES = 800  # with its merge rule, and what parsing it leaves behind

# What may be meant, but more likely is not.
UNCLOSED = "no end-of-turn token follows {}, so the model will not learn to stop there"
CLOSED_TWICE = "the template adds an end-of-turn token to {} that already ended in one"
ALTERED = "the chat template changes or leaves out the text of {}; see validate --show"


class Question(NamedTuple):
    ids: list[int]
    answer: str | None  # the row's own, if it has one


class Encoder:
    """Opens the tokenizer only once there is text, so that a model without one trains on ids."""

    def __init__(self, saved: SavedTokenizer, vocabulary: int, context: int):
        self.saved, self.vocabulary, self.context = saved, vocabulary, context
        self.doubts: Counter[str] = Counter()  # how many messages each applies to

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.saved)

    @property
    def has_tokenizer(self) -> bool:
        return self.saved.file.exists()

    @property
    def nbytes(self) -> int:
        """About what the tokenizer takes, once there has been text to open it for."""
        return self.vocabulary * TOKENIZER_ENTRY_BYTES if "tokenizer" in vars(self) else 0

    def example(self, row: Row) -> Example:
        match self._as_chat(row):
            case TokenRow(ids, trained):
                pass
            case Conversation() as conversation:
                ids, trained = self._conversation(conversation)
            case Completion() as completion:
                ids, trained = self._continuation(completion)
            case Text(text):
                ids, trained = self._continuation(Completion("", text))
        if not any(trained[1:]):
            raise InputError("the row has nothing to train: no token after the first has a label")
        return Example(np.array(self._checked(ids), np.int32), np.array([False, *trained[1:]]))

    def windows(self, text: str, length: int) -> list[Example]:
        """A long text as examples of at most `length` tokens. Each opens as a text does.

        Without a BOS, a window repeats the token before it, so that every token is predicted.
        """
        whole, opening = self.example(Text(text)).ids, self.tokenizer.opening_ids
        lead = len(opening) or 1
        if length <= lead:
            raise InputError(f"a window of {length} tokens leaves nothing to train")
        pieces = [
            np.r_[
                whole[:lead] if opening else whole[start - 1], whole[start : start + length - lead]
            ]
            for start in range(lead, len(whole), length - lead)
        ]
        return [Example(ids, np.arange(len(ids)) >= lead) for ids in pieces]

    def question(self, row: Row, *, raw: bool = False) -> Question:
        """All that precedes a row's last answer. With `raw`, a prompt gets no template."""
        match row if raw else self._as_chat(row):
            case TokenRow(ids, trained):
                end = max((i + 1 for i, flag in enumerate(trained) if flag), default=0)
                start = max((i + 1 for i in range(end) if not trained[i]), default=0)
                answer = self.tokenizer.decode(self._checked(ids[start:end])) if start else None
                ids = ids[: start or None]
            case Conversation(messages):
                answer = messages[-1]["content"] if messages[-1]["role"] == "assistant" else None
                text = self._template.render(
                    messages if answer is None else messages[:-1], open_answer=True
                )
                ids = self.tokenizer.encode(text)[0]
            case Completion(prompt, answer):
                ids = self._opened(self.tokenizer.encode(prompt)[0])
            case Text():
                raise InputError("a text row has no prompt to answer")
        if not 0 < len(ids) < self.context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens; this model takes 1 to {self.context - 1:,}"
            )
        return Question(self._checked(ids), answer)

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds. Decoded alone, it could lose its leading space."""
        before = self.tokenizer.decode(prompt[-1:])
        text = self.tokenizer.decode(prompt[-1:] + new)
        return text[len(before) :] if text.startswith(before) else self.tokenizer.decode(new)

    def stop_ids(self) -> list[int]:
        """The tokens that end an answer: EOS, the template's own, and those the model declares."""
        stops = [self.tokenizer.eos_id]
        if self.tokenizer.template:
            sample = self.example(Completion("Hello", "Hi"))
            stops += {int(sample.ids[sample.trained][-1])} & self.tokenizer.marker_ids
        stops += [token for token in self.saved.stop_ids if 0 <= token < self.vocabulary]
        return [token for token in dict.fromkeys(stops) if token is not None]

    @property
    def _template(self) -> ChatTemplate:
        if self.tokenizer.template is None:
            raise InputError(
                "messages need a chat template, and this model has none; "
                "use its instruction-tuned version, or prompt and completion rows"
            )
        return self.tokenizer.template

    def _as_chat(self, row: Row) -> Row:
        if not isinstance(row, Completion) or self.tokenizer.template is None:
            return row
        return row.as_conversation()

    def _conversation(self, row: Conversation) -> tuple[list[int], list[bool]]:
        turns = [
            i
            for i in range(row.first_trained, len(row.messages))
            if row.messages[i]["role"] == "assistant"
        ]
        if not turns:
            raise InputError("the row has nothing to train: it has no completion or assistant turn")
        text = self._template.render(row.messages)
        ids, offsets = self.tokenizer.encode(text)
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        trained, markers = [False] * len(ids), self.tokenizer.marker_ids
        squeezed = "".join(text.split())
        self.doubts.update(
            ALTERED for x in row.messages if "".join(x["content"].split()) not in squeezed
        )
        for turn in turns:
            if not row.messages[turn]["content"].strip():
                raise InputError("the row has nothing to train in an answer: it is empty")
            start, end = self._template.answer_span(row.messages, turn, text)
            if not text[start:end].strip():
                raise InputError(f"the chat template leaves nothing of message {turn} to train")
            # A token that straddles the header's end holds part of the answer, so it is trained.
            first, stop = bisect_right(ends, start), bisect_left(starts, end)
            closer = next((i for i in range(stop, len(ids)) if ids[i] in markers), None)
            if closer is not None and (
                not text[end : starts[closer]].strip()
                or self._template.turn_ending(row.messages, turn).startswith(
                    text[end : ends[closer]]
                )
            ):
                self.doubts[CLOSED_TWICE] += ids[stop - 1] == ids[closer]
                stop = closer + 1
            else:
                self.doubts[UNCLOSED] += ids[stop - 1] not in markers
            trained[first:stop] = [True] * (stop - first)
        return ids, trained

    def _continuation(self, row: Completion) -> tuple[list[int], list[bool]]:
        """Without a template: the prompt, the completion and one EOS, tokenised together."""
        if not row.completion or not row.completion.strip():
            raise InputError("the row has nothing to train: its completion is missing or empty")
        ids, offsets = self.tokenizer.encode(row.prompt + row.completion)
        answer = sum(end > len(row.prompt) for _, end in offsets)
        ids = self._opened(ids)
        if self.tokenizer.eos_id is None:
            self.doubts[UNCLOSED] += 1
        elif ids[-1] != self.tokenizer.eos_id:
            ids, answer = [*ids, self.tokenizer.eos_id], answer + 1
        return ids, [False] * (len(ids) - answer) + [True] * answer

    def _opened(self, ids: list[int]) -> list[int]:
        """With the tokenizer's BOS in front, unless the text brought its own."""
        opening = self.tokenizer.opening_ids
        return ids if ids[: len(opening)] == opening else opening + ids

    def _checked(self, ids: list[int]) -> list[int]:
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"the token id {token} is outside the model's vocabulary of {self.vocabulary:,}"
                )
        return ids
