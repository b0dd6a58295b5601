"""Tokenization of a conversation into token ids and a loss mask."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Literal, NamedTuple, TypeAlias

from engine.data.chat.answer_spans import Span, answer_spans
from engine.data.chat.message_adapter import MessageAdapter, with_texts
from engine.data.chat.rendering import OTHER_TEMPLATE, Rendering
from engine.data.chat.template import PROBE, ChatTemplate
from engine.data.formats import harmony
from engine.data.formats.masks import PART_MASKS, TRAIN, TRAIN_PROMPT
from engine.data.formats.messages import Message, text_of
from engine.data.formats.tools import function_names
from engine.data.formats.unused_fields import ignore_hint
from engine.data.rows import Conversation
from engine.data.tokenization.special_tokens import SAMPLE, SpecialTokens
from engine.data.tokenization.tokenizer import Tokenizer
from engine.data.values import strings_in
from engine.errors import InputError

TrainOn: TypeAlias = Literal["assistant", "last", "all"]
# How a special token in a message is treated. "warn" is "token" with a warning, if no recipe says.
SpecialRule: TypeAlias = Literal["error", "text", "token", "warn"]

MAX_ENDING_TOKENS = 64  # tokens that a template writes between an answer and the end of its turn

# Warnings. Each is formatted with a count of messages.
NO_STOP = "no end-of-turn token follows {}, so the model will not learn to stop there"
CALLS_ONLY = "the chat template prints only the tool calls of {}, without the text beside them"
EMPTY_PROMPT = "the user says nothing in {}"
TEMPLATED_TWICE = "the chat template's special tokens are in {}; it may have been applied twice"
TWO_BOS = "there are two BOS tokens before {}: the template adds one too many"


@dataclass
class ChatTokenizer:
    """A renderer and tokenizer of conversations, for one model's chat template."""

    tokenizer: Tokenizer
    template: ChatTemplate
    adapt: MessageAdapter
    special: SpecialTokens
    rule: SpecialRule
    warnings: Counter[str]

    def prompt(self, row: Conversation) -> list[int]:
        """Return the ids of the prompt for a row's last answer, including any prefill."""
        row = self.adapt(self._checked(row))
        *earlier, last = messages = row.messages[: -1 if row.is_answered else None] or [{}]
        if not last:
            raise InputError("the row has an answer, and no prompt")
        if last["role"] == "assistant" and len(messages) == row.first_trained:
            prefill = {**last, "content": text_of(last) + PROBE}
            rendering = Rendering(self.template, replace(row, messages=[*earlier, prefill]))
            text = rendering.text.rpartition(PROBE)[0]
        else:
            rendering = Rendering(self.template, replace(row, messages=messages), is_prompt=True)
            text = rendering.text
        rendering.require_complete()
        return self._encode(text)[0]

    def whole(self, row: Conversation) -> list[int]:
        """Return the ids of all of a conversation, as a reward model reads it."""
        rendering = Rendering(self.template, self.adapt(self._checked(row)))
        rendering.require_complete()
        self._count_warnings(rendering, ids := self._encode(rendering.text)[0])
        return ids

    def example(self, row: Conversation, train_on: TrainOn) -> tuple[list[int], list[bool]]:
        """Return a row's token ids and its loss mask."""
        original = self._checked(row)
        rendering = Rendering(self.template, row := self.adapt(original))
        rendering.require_complete()
        ids, offsets = self._encode(rendering.text)
        self._count_warnings(rendering, ids)
        turns = _trained_turns(original, train_on)
        if train_on == "all":  # only what is masked has to be found
            turns = [i for i, x in enumerate(original.messages) if TRAIN in x or PART_MASKS in x]
        tokens = _Tokens(ids, offsets, self.tokenizer.marker_ids)
        loss_mask = [train_on == "all"] * len(ids)
        spans = answer_spans(self.template, row, turns, rendering.text) if turns else []
        for turn, span in zip(turns, spans, strict=True):
            message = original.messages[turn]
            _require_answer(message, turn, rendering.text[span.start : span.end])
            # A token that straddles the header's end holds part of the answer, so it is trained.
            first, stop = tokens.within(span.start, span.end)
            if not (span.custom_ending and tokens.is_special(stop - 1)):
                closer = tokens.next_special(stop)
                between = rendering.text[span.end : offsets[closer][0]] if closer else ""
                if closer and (not between.strip() or between in self._endings):
                    stop = closer + 1
                self.warnings[NO_STOP] += not tokens.is_special(stop - 1)
            # Harmony closes an earlier answer by a token that stops nothing. Were it trained, the
            # model would write it too, and run on.
            if self.tokenizer.uses_harmony and ids[stop - 1] == self.tokenizer.id_of(harmony.END):
                stop -= 1
                self.warnings[NO_STOP] += turn == turns[-1]
            loss_mask[first:stop] = [message.get(TRAIN, True)] * (stop - first)
            for start, end in _masked_parts(message, turn, span, rendering.text):
                for token in range(*tokens.within(start, end)):
                    spills = rendering.text[offsets[token][0] : start].strip()
                    loss_mask[token] &= bool(spills) or offsets[token][1] > end
        return ids, loss_mask

    @cached_property
    def _endings(self) -> set[str]:
        """The texts that the template itself writes between an answer and a special token."""
        chat = [SAMPLE[1], {"role": "assistant", "content": PROBE}]
        ending = self.template.render(chat).rpartition(PROBE)[2]
        ids, offsets = self.tokenizer.encode(ending)
        special = self.tokenizer.marker_ids
        return {ending[:start] for x, (start, _) in zip(ids, offsets, strict=True) if x in special}

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        return (self.special if self.rule == "text" else self.tokenizer).encode(text)

    def _checked(self, row: Conversation) -> Conversation:
        """Return the row after applying `rule` to the special tokens in its messages."""
        if self.rule == "text":
            escaped = self.special.escaped
            return replace(row, messages=escaped(row.messages), tools=escaped(row.tools))
        for turn, message in enumerate(row.messages) if self.rule != "token" else ():
            if not self._special_in(message):
                continue
            row = self._with_one_bos(row) if turn == 0 else row
            if (token := self._special_in(row.messages[turn])) and self.rule == "error":
                problem = f"message {turn} holds the special token {token}"
                advice = "text or token, or data.chat_template to false if the rows have it applied"
                raise InputError(f"{problem}; set data.special_tokens to {advice}")
            self.warnings[TEMPLATED_TWICE] += bool(token)
        return row

    def _special_in(self, message: Message) -> str | None:
        is_plain = len(message) == 2 and isinstance(message["content"], str)
        text = message["content"] if is_plain else " ".join(strings_in(message))
        return self.special.first_in(text)

    def _with_one_bos(self, row: Conversation) -> Conversation:
        """Return the row without a BOS that starts its text, if the template adds one."""
        bos = self.tokenizer.decode(self.tokenizer.opening_ids, markers=True)
        first, *others = row.messages
        messages = [with_texts(first, lambda text: text.removeprefix(bos)), *others]
        writes_bos = self.template.render(messages, row.tools, row.variables).startswith(bos)
        return replace(row, messages=messages) if writes_bos else row

    def _count_warnings(self, rendering: Rendering, ids: list[int]) -> None:
        questions = (x for x in rendering.row.messages if x["role"] == "user")
        self.warnings[EMPTY_PROMPT] += sum(not text_of(x).strip() for x in questions)
        self.warnings[CALLS_ONLY] += rendering.calls_without_text
        self.warnings[TWO_BOS] += len(ids) > 1 and ids[0] == ids[1] in self.tokenizer.marker_ids


class _Tokens(NamedTuple):
    """A text's tokens, looked up by the characters that they cover."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    special_ids: set[int]

    def within(self, start: int, end: int) -> tuple[int, int]:
        first = bisect_right(self.offsets, start, key=itemgetter(1))
        return first, bisect_left(self.offsets, (end,))

    def next_special(self, token: int) -> int | None:
        near = range(token, min(token + MAX_ENDING_TOKENS, len(self.ids)))
        return next((i for i in near if self.ids[i] in self.special_ids), None)

    def is_special(self, token: int) -> bool:
        return self.ids[token] in self.special_ids


def _trained_turns(row: Conversation, train_on: TrainOn) -> list[int]:
    flagged = next((x for x in row.messages if TRAIN_PROMPT in x), None)
    if flagged and train_on != "all":
        key = flagged[TRAIN_PROMPT]
        problem = f"{key} asks to train a {flagged['role']} turn, as only data.train_on: all does"
        raise InputError(f"{problem}; if no answer is masked by it, {ignore_hint(key)}")
    first = 0 if train_on == "all" else row.first_trained
    answers = [i for i, x in enumerate(row.messages) if x["role"] == "assistant" and i >= first]
    turns = [i for i in answers if row.messages[i].get(TRAIN, True)]
    turns = turns[-1:] if train_on == "last" else turns
    if not turns and train_on != "all":
        cause = "every answer is masked" if answers else "it has no completion or assistant turn"
        raise InputError(f"the row has nothing to train: {cause}")
    for message in (row.messages[i] for i in turns):
        if not text_of(message).strip() and "tool_calls" not in message:
            raise InputError("the row has nothing to train in an answer: it is empty")
    return turns


def _require_answer(message: Message, turn: int, answer: str) -> None:
    calls = Counter(function_names(message.get("tool_calls")))
    if any(answer.count(name) < count for name, count in calls.items()):
        problem = f"the chat template leaves out a tool call of message {turn}"
        raise InputError(f"{problem}; {OTHER_TEMPLATE}")
    if not answer.strip():
        raise InputError(f"the chat template leaves nothing of message {turn} to train")


def _masked_parts(message: Message, turn: int, span: Span, text: str) -> Iterator[tuple[int, int]]:
    """Yield the character range of each part of an answer that is masked from the loss."""
    if PART_MASKS not in message:
        return
    end = max(span.start, text.rfind(text_of(message).strip(), span.start, span.end))
    for part, is_trained in message[PART_MASKS]:
        if (start := text.find(words := part.strip(), end, span.end)) < 0:
            raise InputError(f"the chat template changes message {turn}, so its masks cannot apply")
        end = start + len(words)
        if not is_trained:
            yield start, end
