"""From a conversation to its token ids, and which of them are trained."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Literal, NamedTuple, TypeAlias

from engine.data.answer_spans import Span, answer_spans
from engine.data.masks import SEGMENTS, TRAIN, TRAIN_PROMPT
from engine.data.message_forms import MessageForms, with_texts
from engine.data.messages import Message, text_of
from engine.data.rendered import OTHER_TEMPLATE, Rendered
from engine.data.rows import Conversation
from engine.data.special_tokens import SAMPLE, SpecialTokens
from engine.data.template import PROBE, ChatTemplate
from engine.data.tokenizer import Tokenizer
from engine.data.tools import function_names
from engine.data.unread import ignoring
from engine.data.values import strings_in
from engine.errors import InputError

TrainOn: TypeAlias = Literal["assistant", "last", "all"]
# What a special token in a message is. Without a recipe to say so, it is a token with a warning.
SpecialTokenRule: TypeAlias = Literal["error", "text", "token", "warn"]

LONGEST_ENDING = 64  # tokens that a template writes between an answer and the end of its turn

# What may be meant, but more likely is not.
UNCLOSED = "no end-of-turn token follows {}, so the model will not learn to stop there"
CALL_ALONE = "the chat template prints only the tool calls of {}, without the text beside them"
NO_PROMPT = "the user says nothing in {}"
MARKED = "the chat template's special tokens are in {}; it may have been applied twice"
TWO_BOS = "there are two BOS tokens before {}: the template adds one too many"


@dataclass
class ConversationEncoder:
    """Renders and tokenises conversations with one model's chat template."""

    tokenizer: Tokenizer
    template: ChatTemplate
    forms: MessageForms
    special: SpecialTokens
    rule: SpecialTokenRule
    doubts: Counter[str]

    def prompt(self, row: Conversation) -> list[int]:
        """Return the ids that ask for a row's last answer, or go on from its prefill."""
        row = self.forms(self._checked(row))
        *earlier, last = messages = row.messages[: -1 if row.is_answered else None] or [{}]
        if not last:
            raise InputError("the row has an answer, and no prompt")
        if last["role"] == "assistant" and len(messages) == row.first_trained:
            prefill = {**last, "content": text_of(last) + PROBE}
            rendered = Rendered(self.template, replace(row, messages=[*earlier, prefill]))
            text = rendered.text.rpartition(PROBE)[0]
        else:
            rendered = Rendered(self.template, replace(row, messages=messages), open_answer=True)
            text = rendered.text
        rendered.require_whole()
        return self._encode(text)[0]

    def example(self, row: Conversation, train_on: TrainOn) -> tuple[list[int], list[bool]]:
        """Return a row's ids, and whether each is trained."""
        written = self._checked(row)
        rendered = Rendered(self.template, row := self.forms(written))
        rendered.require_whole()
        ids, offsets = self._encode(rendered.text)
        self._note_doubts(rendered, ids)
        turns = _trained_turns(written, train_on)
        if train_on == "all":  # only what is masked has to be found
            turns = [i for i, x in enumerate(written.messages) if TRAIN in x or SEGMENTS in x]
        tokens, trained = (
            _Tokens(ids, offsets, self.tokenizer.marker_ids),
            [train_on == "all"] * len(ids),
        )
        spans = answer_spans(self.template, row, turns, rendered.text) if turns else []
        for turn, span in zip(turns, spans, strict=True):
            message = written.messages[turn]
            _require_answer(message, turn, rendered.text[span.start : span.end])
            # A token that straddles the header's end holds part of the answer, so it is trained.
            first, stop = tokens.within(span.start, span.end)
            if not (span.ends_otherwise and tokens.is_marker(stop - 1)):
                closer = tokens.next_marker(stop)
                between = rendered.text[span.end : offsets[closer][0]] if closer else ""
                if closer and (not between.strip() or between in self._endings):
                    stop = closer + 1
                self.doubts[UNCLOSED] += not tokens.is_marker(stop - 1)
            trained[first:stop] = [message.get(TRAIN, True)] * (stop - first)
            for start, end in _masked_parts(message, turn, span, rendered.text):
                for token in range(*tokens.within(start, end)):
                    spills = rendered.text[offsets[token][0] : start].strip()
                    trained[token] &= bool(spills) or offsets[token][1] > end
        return ids, trained

    @cached_property
    def _endings(self) -> set[str]:
        """The texts that the template itself writes between an answer and a special token."""
        ending = self.template.turn_ending(SAMPLE[1:], None, 1)
        ids, offsets = self.tokenizer.encode(ending)
        markers = self.tokenizer.marker_ids
        return {ending[:start] for x, (start, _) in zip(ids, offsets, strict=True) if x in markers}

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        return (self.special if self.rule == "text" else self.tokenizer).encode(text)

    def _checked(self, row: Conversation) -> Conversation:
        """Return a row with the special tokens in its messages dealt with, as the rule says."""
        if self.rule == "text":
            return replace(
                row,
                messages=self.special.escaped(row.messages),
                tools=self.special.escaped(row.tools),
            )
        for turn, message in enumerate(row.messages) if self.rule != "token" else ():
            if not self._marker_in(message):
                continue
            row = self._with_one_bos(row) if turn == 0 else row
            if (marker := self._marker_in(row.messages[turn])) and self.rule == "error":
                raise InputError(
                    f"message {turn} holds the special token {marker}; set data.special_tokens to "
                    "text or token, or data.chat_template to false if the rows have it applied"
                )
            self.doubts[MARKED] += bool(marker)
        return row

    def _marker_in(self, message: Message) -> str | None:
        is_plain = len(message) == 2 and isinstance(message["content"], str)
        return self.special.first_in(
            message["content"] if is_plain else " ".join(strings_in(message))
        )

    def _with_one_bos(self, row: Conversation) -> Conversation:
        """Return a row without the BOS that opens its text, if the template writes one."""
        bos = self.tokenizer.decode(self.tokenizer.opening_ids, markers=True)
        first, *others = row.messages
        messages = [with_texts(first, lambda text: text.removeprefix(bos)), *others]
        writes_bos = self.template.render(messages, row.tools, row.variables).startswith(bos)
        return replace(row, messages=messages) if writes_bos else row

    def _note_doubts(self, rendered: Rendered, ids: list[int]) -> None:
        questions = (x for x in rendered.row.messages if x["role"] == "user")
        self.doubts[NO_PROMPT] += sum(not text_of(x).strip() for x in questions)
        self.doubts[CALL_ALONE] += rendered.calls_without_text
        self.doubts[TWO_BOS] += len(ids) > 1 and ids[0] == ids[1] in self.tokenizer.marker_ids


class _Tokens(NamedTuple):
    """A text's tokens, looked up by the characters that they cover."""

    ids: list[int]
    offsets: list[tuple[int, int]]
    markers: set[int]

    def within(self, start: int, end: int) -> tuple[int, int]:
        return bisect_right(self.offsets, start, key=itemgetter(1)), bisect_left(
            self.offsets, (end,)
        )

    def next_marker(self, token: int) -> int | None:
        near = range(token, min(token + LONGEST_ENDING, len(self.ids)))
        return next((i for i in near if self.ids[i] in self.markers), None)

    def is_marker(self, token: int) -> bool:
        return self.ids[token] in self.markers


def _trained_turns(row: Conversation, train_on: TrainOn) -> list[int]:
    asking = next((x for x in row.messages if TRAIN_PROMPT in x), None)
    if asking and train_on != "all":
        key = asking[TRAIN_PROMPT]
        problem = f"{key} asks to train a {asking['role']} turn, as only data.train_on: all does"
        raise InputError(f"{problem}; if no answer is masked by it, {ignoring(key)}")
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
    """Yield the characters of each part of an answer that is not trained."""
    if SEGMENTS not in message:
        return
    end = max(span.start, text.rfind(text_of(message).strip(), span.start, span.end))
    for part, is_trained in message[SEGMENTS]:
        if (start := text.find(words := part.strip(), end, span.end)) < 0:
            raise InputError(f"the chat template changes message {turn}, so its masks cannot apply")
        end = start + len(words)
        if not is_trained:
            yield start, end
