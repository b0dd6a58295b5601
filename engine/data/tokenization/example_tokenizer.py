"""Tokenization of parsed rows into training examples and generation prompts."""

from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from engine.data import rows
from engine.data.chat.message_adapter import MessageAdapter
from engine.data.chat.template import prints_date
from engine.data.examples import Example
from engine.data.formats import harmony
from engine.data.formats.messages import text_of
from engine.data.formats.tool_calls import Tools
from engine.data.tokenization.conversations import NO_STOP, ChatTokenizer, SpecialRule, TrainOn
from engine.data.tokenization.special_tokens import SpecialTokens
from engine.data.tokenization.texts import closed
from engine.data.tokenization.tokenizer import Tokenizer
from engine.errors import InputError
from engine.formats.sentence_transformers import SentenceConfig
from engine.formats.tokenizer import SavedTokenizer

NO_PREFERENCE = "the rejected answer is the chosen one in {}, which teaches no preference"


class Question(NamedTuple):
    """A tokenized prompt for generation, with its reference answer."""

    ids: list[int]
    answer: str | None  # None if the row has none
    tools: Tools = None  # that the prompt offers


@dataclass
class ExampleTokenizer:
    """A converter of rows to token ids, which applies the chat template and builds the loss mask.

    The tokenizer is loaded only once there is text, so a model without one can train on input_ids.
    """

    saved: SavedTokenizer
    vocab_size: int
    max_length: int
    train_on: TrainOn = "assistant"
    day: date | None = None  # for a template that prints it; by default today
    special_tokens: SpecialRule = "warn"
    sentence: SentenceConfig | None = None  # of an embedding model, for its prompts
    warnings: Counter[str] = field(default_factory=Counter)  # each with its count of messages

    @cached_property
    def raw(self) -> Tokenizer:
        return Tokenizer(self.saved, self.day)

    @property
    def has_tokenizer(self) -> bool:
        return self.saved.file.exists()

    def identity(self) -> list[Any]:
        """Return every setting that affects how a row is tokenized, for use in a cache key."""
        saved, template = self.saved, self.saved.template
        day = str(self.day or date.today()) if prints_date(template) else None
        texts = [self.has_tokenizer and saved.definition, template and template.source]
        settings = [self.vocab_size, self.train_on, self.special_tokens, day]
        settings += [repr(self.sentence), self.has_tokenizer and saved.has_token_types]
        return [*settings, dict(saved.special), *texts]

    def reading_like(self, other: "ExampleTokenizer") -> "ExampleTokenizer":
        """Return this tokenizer with another's settings for reading rows."""
        rule = other.special_tokens
        return replace(self, train_on=other.train_on, day=other.day, special_tokens=rule)

    def example(self, row: rows.Row) -> Example:
        match row:
            case rows.Pair(chosen, rejected):
                return self._pair(self._sequence(chosen), self._sequence(rejected))
            case rows.Scored(rows.Pair(chosen, rejected), margin):
                return self._pair(self.to_score(chosen), self.to_score(rejected), margin)
            case rows.Scored(answered):
                assert isinstance(answered, rows.Single)
                return self.to_score(answered)
            case rows.Vote(answered, is_good):
                return replace(self._sequence(answered), metadata=is_good)
            case rows.Labeled() | rows.TextGroup():
                return self.whole_texts(row)
            case rows.Prompt(dialogue, columns):
                ids, answer, _ = self._question(dialogue)
                metadata = {"answer": answer, "columns": columns}
                return Example.untrained(self.checked(ids), metadata)
        return self._sequence(row)

    def _pair(self, chosen: Example, rejected: Example, margin: float | None = None) -> Example:
        self.warnings[NO_PREFERENCE] += np.array_equal(chosen.ids, rejected.ids)
        if chosen.type_start != rejected.type_start:
            raise InputError("an encoder needs chosen and rejected to have the same prompt")
        return Example.joined([chosen, rejected], margin)

    def to_score(self, row: rows.Single, limit: int | None = None) -> Example:
        """Tokenize a prompt and its answer for a reward model.

        An encoder, whose tokenizer closes every text itself, reads them as a pair of texts, of
        which any `limit` shortens the longer. For a decoder, it removes the first tokens.
        """
        assert not isinstance(row, rows.TokenRow)
        if self.raw.closing_ids and not self.raw.template:
            *prompt, answer = _texts_of(row)
            pair = ("\n\n".join(prompt), None, answer) if prompt else (answer, None)
            return self.whole_texts(rows.Labeled(*pair), limit)
        if isinstance(chat := self._as_chat(row), rows.Conversation):
            ids = self._conversations.whole(chat)
        else:
            separator = row.separator if isinstance(row, rows.Completion) else ""
            ids = self._with_bos(self.encode(separator.join(_texts_of(row)))[0])
            ids += [x for x in [self.raw.eos_id] if x is not None and [x] != ids[-1:]]
        while len(ids) > 1 and ids[-1] == self._pad_id:  # which transformers takes for padding
            ids.pop()
        return Example.untrained(self.checked(ids[-limit:] if limit else ids))

    @cached_property
    def _pad_id(self) -> int | None:
        return self.raw.id_of(self.saved.special.get("pad_token", ""))

    def whole_texts(self, row: rows.Labeled | rows.TextGroup, limit: int | None = None) -> Example:
        """Tokenize a row that is classified or embedded. Any `limit` spares the special tokens."""
        if isinstance(row, rows.TextGroup):
            names = ["query", *["document"] * len(row.texts)] if row.score is None else [None] * 2
            named = zip(row.texts, names, strict=False)
            return Example.joined([self.to_embed(*x, limit) for x in named], row.score)
        if row.text_pair is None:
            return self._whole_text(row.text, limit, row.label)
        first, second = (self.encode(text)[0] for text in (row.text, row.text_pair))
        ids, start = self.raw.pair_layout.join(first, second, limit)
        has_types = self._has_token_types and start < len(ids)
        return replace(
            Example.untrained(self.checked(ids), row.label), type_start=start * has_types
        )

    def to_embed(self, text: str, prompt_name: str | None, limit: int | None = None) -> Example:
        """Tokenize a text after one of the model's prompts."""
        sentence = self.sentence or SentenceConfig()
        text = sentence.prompt(prompt_name) + text
        return self._whole_text(text.lower() if sentence.do_lower_case else text, limit)

    def _whole_text(self, text: str, limit: int | None, metadata: Any = None) -> Example:
        ids = closed(self._with_bos(self.encode(text)[0]), self.raw.closing_ids, limit)
        return Example.untrained(self.checked(ids), metadata)

    @cached_property
    def _has_token_types(self) -> bool:
        return self.saved.has_token_types and self.raw.pair_layout.has_types

    def _sequence(self, row: rows.Single) -> Example:
        match self._as_chat(row):
            case rows.TokenRow(ids, mask):
                pass
            case rows.Conversation() as conversation:
                ids, mask = self._conversations.example(conversation, self.train_on)
            case rows.Completion() as completion:
                ids, mask = self._plain_completion(completion)
            case rows.Text(text, start):
                ids, mask = self._plain_completion(rows.Completion(text[:start], text[start:]))
        if not any(mask[1:]):
            raise InputError("the row has nothing to train: no token after the first has a label")
        return Example(np.array(self.checked(ids), np.int32), np.array([False, *mask[1:]]))

    def question(self, row: rows.Row, *, raw: bool = False) -> Question:
        """Tokenize all that precedes a row's last answer. `raw` skips the template for a prompt."""
        assert isinstance(row, rows.Single)
        question = self._question(row, raw)
        if (length := len(question.ids)) >= self.max_length:
            raise self._bad_prompt(length)
        self.checked(question.ids)
        return question

    def _question(self, row: rows.Single, raw: bool = False) -> Question:
        match row if raw else self._as_chat(row):
            case rows.TokenRow(ids, trained):
                end = max((i + 1 for i, flag in enumerate(trained) if flag), default=0)
                start = max((i + 1 for i in range(end) if not trained[i]), default=0)
                answer = self.raw.decode(self.checked(ids[start:end])) if start else None
                ids = ids[: start or None]
            case rows.Conversation() as conversation:
                ids = self._conversations.prompt(conversation)
                answer = text_of(conversation.messages[-1]) if conversation.is_answered else None
            case rows.Completion(prompt, answer, separator):
                ids = self._with_bos(self.encode(prompt + separator)[0])
            case rows.Text(text, start):
                if not start:
                    raise InputError("a text row has no prompt to answer")
                ids, answer = self._with_bos(self.encode(text[:start])[0]), text[start:]
        if not ids:
            raise self._bad_prompt(0)
        return Question(ids, answer, row.tools if isinstance(row, rows.Conversation) else None)

    def _bad_prompt(self, length: int) -> InputError:
        longest = self.max_length - 1
        return InputError(f"the prompt has {length:,} tokens; this model takes 1 to {longest:,}")

    def trained_answer(self, row: rows.Row) -> str | None:
        """Return a chat's last answer as it is trained, with the template's markup around it."""
        chat = self._as_chat(row) if isinstance(row, rows.Single) else None
        if not isinstance(chat, rows.Conversation):
            return None
        example = self._last_answer_only.example(row)
        return harmony.without_final_header(
            self.raw.decode(example.ids[example.loss_mask].tolist())
        )

    def continuation(self, prompt: list[int], new: list[int]) -> str:
        """Decode `new` as the continuation of `prompt`; alone, it could lose its leading space."""
        before = self.raw.decode(prompt[-1:])
        text = self.raw.decode(prompt[-1:] + new)
        text = text[len(before) :] if text.startswith(before) else self.raw.decode(new)
        return harmony.without_final_header(text)

    def stop_ids(self) -> list[int]:
        """Return the stop tokens: EOS, the template's end of turn, and the model's own."""
        stops = [self.raw.eos_id]
        if self.raw.template:
            sample = self._last_answer_only.example(rows.Completion("1", "2"))
            stops += {int(sample.ids[sample.loss_mask][-1])} & self.raw.marker_ids
        stops += [token for token in self.saved.stop_ids if 0 <= token < self.vocab_size]
        stops += [self.raw.id_of(harmony.CALL)] * self.raw.uses_harmony
        return [token for token in dict.fromkeys(stops) if token is not None]

    @cached_property
    def _last_answer_only(self) -> "ExampleTokenizer":
        """A copy that trains only on the last answer, and whose warnings are discarded."""
        other = replace(self, train_on="last", warnings=Counter())
        other.raw = self.raw
        return other

    @cached_property
    def _special(self) -> SpecialTokens:
        return SpecialTokens(self.raw, self.saved)

    @cached_property
    def _conversations(self) -> ChatTokenizer:
        if (template := self.raw.template) is None:
            problem = "messages, tools and system prompts need a chat template, and there is none"
            advice = "set data.chat_template, or use prompt and completion rows"
            raise InputError(f"{problem}; {advice}")
        adapt, rule = MessageAdapter(template), self.special_tokens
        return ChatTokenizer(self.raw, template, adapt, self._special, rule, self.warnings)

    def _as_chat(self, row: rows.Single) -> rows.Single:
        if isinstance(row, rows.Completion) and self.raw.template:
            return row.as_conversation()
        return row

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Tokenize a text without a template, returning its ids and their character offsets."""
        if self.special_tokens == "text":
            return self._special.encode(self._special.escaped(text))
        return self.raw.encode(text)

    def _plain_completion(self, row: rows.Completion) -> tuple[list[int], list[bool]]:
        """Tokenize a prompt, its completion and one EOS together, without a chat template."""
        if not row.completion or not row.completion.strip():
            raise InputError("the row has nothing to train: its completion is missing or empty")
        prompt = row.prompt + row.separator
        ids, offsets = self.encode(prompt + row.completion)
        answer = sum(end > len(prompt) or self.train_on == "all" for _, end in offsets)
        ids = self._with_bos(ids)
        if self.raw.eos_id is None:
            self.warnings[NO_STOP] += 1
        elif ids[-1:] != [self.raw.eos_id]:
            ids, answer = [*ids, self.raw.eos_id], answer + 1
        return ids, [False] * (len(ids) - answer) + [True] * answer

    def _with_bos(self, ids: list[int]) -> list[int]:
        """Prepend the tokenizer's BOS, unless the ids already start with it."""
        bos = self.raw.opening_ids
        return ids if ids[: len(bos)] == bos else bos + ids

    def checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise InputError("the text has no tokens")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocab_size:
                vocabulary = f"the model's vocabulary of {self.vocab_size:,}"
                raise InputError(f"the token id {token} is outside {vocabulary}")
        return ids


def _texts_of(row: rows.Dialogue | rows.Text) -> list[str]:
    if isinstance(row, rows.Conversation):
        return list(map(text_of, row.messages))
    return [row.text] if isinstance(row, rows.Text) else [row.prompt, row.completion or ""]
