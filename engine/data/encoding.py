"""From rows to token ids: examples to train on, and prompts to answer."""

import json
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from engine.data.examples import Example
from engine.data.messages import REASONING_KEYS, function_names, text_of
from engine.data.rows import (
    Completion,
    Conversation,
    Labelled,
    Pair,
    Prompt,
    Row,
    Single,
    Text,
    TokenRow,
)
from engine.data.template import ChatTemplate, Span, prints_date
from engine.data.tokenizer import Tokenizer
from engine.errors import InputError
from engine.formats.tokenizer import SavedTokenizer

NOTHING = "(?!)"  # a pattern

# What may be meant, but more likely is not.
UNCLOSED = "no end-of-turn token follows {}, so the model will not learn to stop there"
CLOSED_TWICE = "the template adds an end-of-turn token to {} that already ended in one"
ALTERED = "the chat template changes or leaves out the text of {}; see validate --show"
NO_PROMPT = "the user says nothing in {}"
MARKED = "the chat template's special tokens are in {}; it would be applied twice"
NO_PREFERENCE = "the rejected answer is the chosen one in {}, which teaches no preference"
TWO_BOS = "there are two BOS tokens before {}: the template or the text adds one too many"


class Question(NamedTuple):
    ids: list[int]
    answer: str | None  # the row's own, if it has one


def _shows(text: str, content: str) -> bool:
    """Whatever its spacing, and perhaps quoted, as a tool's result may be."""
    if content in text or json.dumps(content, ensure_ascii=False)[1:-1] in text:
        return True
    return "".join(content.split()) in "".join(text.split())


@dataclass
class Encoder:
    """Opens the tokenizer only once there is text, so that a model without one trains on ids."""

    saved: SavedTokenizer
    vocabulary: int
    context: int
    train_on: Literal["assistant", "last", "all"] = "assistant"
    day: date | None = None  # for a template that prints it; by default today
    doubts: Counter[str] = field(default_factory=Counter)  # how many messages each applies to

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.saved, self.day)

    @property
    def has_tokenizer(self) -> bool:
        return self.saved.file.exists()

    def identity(self) -> list[Any]:
        """All that decides what a row becomes."""
        saved, template = self.saved, self.saved.template
        day = str(self.day or date.today()) if prints_date(template) else None
        texts = [self.has_tokenizer and saved.definition, template and template.source]
        return [self.vocabulary, self.train_on, day, dict(saved.special), *texts]

    def example(self, row: Row) -> Example:
        match row:
            case Pair(chosen, rejected):
                first, second = self._sequence(chosen), self._sequence(rejected)
                self.doubts[NO_PREFERENCE] += np.array_equal(first.ids, second.ids)
                return Example.pair(first, second)
            case Labelled(text, label):
                ids = self._opened(self.tokenizer.encode(text)[0]) + self.tokenizer.closing_ids
                return Example.untrained(self.checked(ids), label)
            case Prompt(dialogue, columns):
                ids, answer = self._question(dialogue)
                return Example.untrained(self.checked(ids), {"answer": answer, "columns": columns})
        return self._sequence(row)

    def _sequence(self, row: Single) -> Example:
        match self._as_chat(row):
            case TokenRow(ids, trained):
                pass
            case Conversation() as conversation:
                ids, trained = self._conversation(conversation)
            case Completion() as completion:
                ids, trained = self._continuation(completion)
            case Text(text, start):
                ids, trained = self._continuation(Completion(text[:start], text[start:]))
        if not any(trained[1:]):
            raise InputError("the row has nothing to train: no token after the first has a label")
        return Example(np.array(self.checked(ids), np.int32), np.array([False, *trained[1:]]))

    def question(self, row: Row, *, raw: bool = False) -> Question:
        """All that precedes a row's last answer. With `raw`, a prompt gets no template."""
        assert isinstance(row, Single)
        question = self._question(row, raw)
        if (length := len(question.ids)) >= self.context:
            raise InputError(
                f"the prompt has {length:,} tokens; this model takes 1 to {self.context - 1:,}"
            )
        self.checked(question.ids)
        return question

    def _question(self, row: Single, raw: bool = False) -> Question:
        match row if raw else self._as_chat(row):
            case TokenRow(ids, trained):
                end = max((i + 1 for i, flag in enumerate(trained) if flag), default=0)
                start = max((i + 1 for i in range(end) if not trained[i]), default=0)
                answer = self.tokenizer.decode(self.checked(ids[start:end])) if start else None
                ids = ids[: start or None]
            case Conversation(messages, _, tools):
                last, answer = messages[-1], None
                if last["role"] == "assistant":
                    answer, messages = text_of(last), messages[:-1]
                ids = self.tokenizer.encode(
                    self._template.render(messages, tools, open_answer=True)
                )[0]
            case Completion(prompt, answer, joint):
                ids = self._opened(self.tokenizer.encode(prompt + joint)[0])
            case Text(text, start):
                if not start:
                    raise InputError("a text row has no prompt to answer")
                ids, answer = self._opened(self.tokenizer.encode(text[:start])[0]), text[start:]
        if not ids:
            raise InputError(f"the prompt has 0 tokens; this model takes 1 to {self.context - 1:,}")
        return Question(ids, answer)

    def as_taught(self, row: Row) -> str | None:
        """A conversation's last answer with all that the template has the model write around it."""
        if not isinstance(row, Single) or not isinstance(self._as_chat(row), Conversation):
            return None
        example = self._for_samples.example(row)
        return self.tokenizer.decode(example.ids[example.trained].tolist())

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds. Decoded alone, it could lose its leading space."""
        before = self.tokenizer.decode(prompt[-1:])
        text = self.tokenizer.decode(prompt[-1:] + new)
        return text[len(before) :] if text.startswith(before) else self.tokenizer.decode(new)

    def stop_ids(self) -> list[int]:
        """The tokens that end an answer: EOS, the template's own, and those the model declares."""
        stops = [self.tokenizer.eos_id]
        if self.tokenizer.template:
            sample = self._for_samples.example(Completion("Hello", "Hi"))
            stops += {int(sample.ids[sample.trained][-1])} & self.tokenizer.marker_ids
        stops += [token for token in self.saved.stop_ids if 0 <= token < self.vocabulary]
        return [token for token in dict.fromkeys(stops) if token is not None]

    @property
    def _for_samples(self) -> "Encoder":
        """It trains on the last answer, and keeps its doubts to itself."""
        other = replace(self, train_on="last", doubts=Counter())
        other.tokenizer = self.tokenizer
        return other

    @property
    def _template(self) -> ChatTemplate:
        if self.tokenizer.template is None:
            raise InputError(
                "messages, tools and system prompts need a chat template, and there is none; "
                "set data.chat_template, or use prompt and completion rows"
            )
        return self.tokenizer.template

    def _as_chat(self, row: Single) -> Single:
        if isinstance(row, Conversation):
            return replace(row, messages=list(map(self._template.readable, row.messages)))
        if isinstance(row, Completion) and self.tokenizer.template:
            return row.as_conversation()
        return row

    def _conversation(self, row: Conversation) -> tuple[list[int], list[bool]]:
        messages, tools, template = row.messages, row.tools, self._template
        text = template.render(messages, tools)
        ids, offsets = self.tokenizer.encode(text)
        self._check_rendering(row, text, ids)
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        turns = (
            answers if self.train_on == "all" else [i for i in answers if i >= row.first_trained]
        )
        turns = turns[-1:] if self.train_on == "last" else turns
        if any(not text_of(messages[i]).strip() and "tool_calls" not in messages[i] for i in turns):
            raise InputError("the row has nothing to train in an answer: it is empty")
        if self.train_on == "all":
            return ids, [True] * len(ids)
        if not turns:
            raise InputError("the row has nothing to train: it has no completion or assistant turn")
        starts, ends = zip(*offsets, strict=True) if offsets else ((), ())
        trained, markers = [False] * len(ids), self.tokenizer.marker_ids
        for turn in turns:
            start, end, ends_otherwise = self._answer(row, turn, text)
            # A token that straddles the header's end holds part of the answer, so it is trained.
            first, stop = bisect_right(ends, start), bisect_left(starts, end)
            closer = next((i for i in range(stop, len(ids)) if ids[i] in markers), None)
            if ends_otherwise and ids[stop - 1] in markers:
                pass
            elif closer is not None and (
                not text[end : starts[closer]].strip()
                or template.turn_ending(messages, tools, turn).startswith(text[end : ends[closer]])
            ):
                self.doubts[CLOSED_TWICE] += ids[stop - 1] == ids[closer]
                stop = closer + 1
            else:
                self.doubts[UNCLOSED] += ids[stop - 1] not in markers
            trained[first:stop] = [True] * (stop - first)
        return ids, trained

    def _answer(self, row: Conversation, turn: int, text: str) -> Span:
        message = row.messages[turn]
        span = self._template.answer_span(row.messages, row.tools, turn, text)
        answer = text[span.start : span.end]
        if any(name not in answer for name in function_names(message.get("tool_calls"))):
            raise InputError(f"the chat template leaves out a tool call of message {turn}")
        if not answer.strip():
            raise InputError(f"the chat template leaves nothing of message {turn} to train")
        thoughts = [x for key in REASONING_KEYS if isinstance(x := message.get(key), str)]
        self.doubts[ALTERED] += not all(_shows(answer, x) for x in (text_of(message), *thoughts))
        return span

    def _check_rendering(self, row: Conversation, text: str, ids: list[int]) -> None:
        if row.tools and text == self._template.render(row.messages):
            raise InputError("the chat template ignores tools; see data.chat_template")
        for turn, message in enumerate(row.messages):
            if any(name not in text for name in function_names(message.get("tool_calls"))):
                raise InputError(f"the chat template leaves out a tool call of message {turn}")
            self.doubts[NO_PROMPT] += message["role"] == "user" and not text_of(message).strip()
        for content in (text_of(x) for x in row.messages if x["role"] != "assistant"):
            self.doubts[MARKED] += bool(self._turn_markers.search(content))
            self.doubts[ALTERED] += not _shows(text, content)
        self.doubts[TWO_BOS] += len(ids) > 1 and ids[0] == ids[1] in self.tokenizer.marker_ids

    @cached_property
    def _turn_markers(self) -> re.Pattern[str]:
        """The special tokens that the template writes."""
        tokenizer, sample = self.tokenizer, Completion("Hello", "Hi").as_conversation().messages
        with suppress(InputError):
            ids = tokenizer.marker_ids.intersection(
                tokenizer.encode(self._template.render(sample))[0]
            )
            texts = [re.escape(tokenizer.decode([token], markers=True)) for token in ids]
            return re.compile("|".join(texts) or NOTHING)
        return re.compile(NOTHING)

    def _continuation(self, row: Completion) -> tuple[list[int], list[bool]]:
        """Without a template: the prompt, the completion and one EOS, tokenised together."""
        if not row.completion or not row.completion.strip():
            raise InputError("the row has nothing to train: its completion is missing or empty")
        prompt = row.prompt + row.joint
        ids, offsets = self.tokenizer.encode(prompt + row.completion)
        answer = sum(end > len(prompt) or self.train_on == "all" for _, end in offsets)
        ids = self._opened(ids)
        if self.tokenizer.eos_id is None:
            self.doubts[UNCLOSED] += 1
        elif ids[-1:] != [self.tokenizer.eos_id]:
            ids, answer = [*ids, self.tokenizer.eos_id], answer + 1
        return ids, [False] * (len(ids) - answer) + [True] * answer

    def _opened(self, ids: list[int]) -> list[int]:
        """With the tokenizer's BOS in front, unless the text brought its own."""
        opening = self.tokenizer.opening_ids
        return ids if ids[: len(opening)] == opening else opening + ids

    def checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise InputError("the text makes no tokens")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"the token id {token} is outside the model's vocabulary of {self.vocabulary:,}"
                )
        return ids
