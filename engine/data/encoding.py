"""From rows to token ids: examples to train on, and prompts to answer."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from engine.data.conversations import UNCLOSED, ConversationEncoder, SpecialTokenRule, TrainOn
from engine.data.examples import Example
from engine.data.message_forms import MessageForms
from engine.data.messages import text_of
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
from engine.data.special_tokens import SpecialTokens
from engine.data.template import prints_date
from engine.data.tokenizer import Tokenizer
from engine.errors import InputError
from engine.formats.tokenizer import SavedTokenizer

NO_PREFERENCE = "the rejected answer is the chosen one in {}, which teaches no preference"


class Question(NamedTuple):
    ids: list[int]
    answer: str | None  # the row's own, if it has one


@dataclass
class Encoder:
    """Opens the tokenizer only once there is text, so that a model without one trains on ids."""

    saved: SavedTokenizer
    vocabulary: int
    context: int
    train_on: TrainOn = "assistant"
    day: date | None = None  # for a template that prints it; by default today
    special_tokens: SpecialTokenRule = "warn"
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
        return [
            self.vocabulary,
            self.train_on,
            self.special_tokens,
            day,
            dict(saved.special),
            *texts,
        ]

    def example(self, row: Row) -> Example:
        match row:
            case Pair(chosen, rejected):
                first, second = self._sequence(chosen), self._sequence(rejected)
                self.doubts[NO_PREFERENCE] += np.array_equal(first.ids, second.ids)
                return Example.pair(first, second)
            case Labelled(text, label):
                ids = self._opened(self.encode(text)[0]) + self.tokenizer.closing_ids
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
                ids, trained = self._conversations.example(conversation, self.train_on)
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
            case Conversation() as conversation:
                ids = self._conversations.prompt(conversation)
                answer = text_of(conversation.messages[-1]) if conversation.is_answered else None
            case Completion(prompt, answer, joint):
                ids = self._opened(self.encode(prompt + joint)[0])
            case Text(text, start):
                if not start:
                    raise InputError("a text row has no prompt to answer")
                ids, answer = self._opened(self.encode(text[:start])[0]), text[start:]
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
            sample = self._for_samples.example(Completion("1", "2"))
            stops += {int(sample.ids[sample.trained][-1])} & self.tokenizer.marker_ids
        stops += [token for token in self.saved.stop_ids if 0 <= token < self.vocabulary]
        return [token for token in dict.fromkeys(stops) if token is not None]

    @cached_property
    def _for_samples(self) -> "Encoder":
        """It trains on the last answer, and keeps its doubts to itself."""
        other = replace(self, train_on="last", doubts=Counter())
        other.tokenizer = self.tokenizer
        return other

    @cached_property
    def _special(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer, self.saved)

    @cached_property
    def _conversations(self) -> ConversationEncoder:
        if (template := self.tokenizer.template) is None:
            raise InputError(
                "messages, tools and system prompts need a chat template, and there is none; "
                "set data.chat_template, or use prompt and completion rows"
            )
        forms, rule = MessageForms(template), self.special_tokens
        return ConversationEncoder(
            self.tokenizer, template, forms, self._special, rule, self.doubts
        )

    def _as_chat(self, row: Single) -> Single:
        if isinstance(row, Completion) and self.tokenizer.template:
            return row.as_conversation()
        return row

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokenise a text that gets no template, giving its ids and the characters of each."""
        if self.special_tokens == "text":
            return self._special.encode(self._special.escaped(text))
        return self.tokenizer.encode(text)

    def _continuation(self, row: Completion) -> tuple[list[int], list[bool]]:
        """Without a template: the prompt, the completion and one EOS, tokenised together."""
        if not row.completion or not row.completion.strip():
            raise InputError("the row has nothing to train: its completion is missing or empty")
        prompt = row.prompt + row.joint
        ids, offsets = self.encode(prompt + row.completion)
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
