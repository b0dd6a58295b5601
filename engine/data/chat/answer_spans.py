"""The character span of each assistant answer in a rendered conversation.

An answer is found by what changes when a placeholder replaces it. Searching for its text would fail
where the question has that text too, or the template trims it; and a shorter conversation need not
render as a prefix of a longer one.

To keep the time linear in the number of turns, all answers are replaced at once. A delimiter
around the text of every other message divides both renderings into pieces with one answer each.
"""

import json
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from engine.data.chat.message_adapter import with_arguments, with_texts
from engine.data.chat.template import PROBE, ChatTemplate
from engine.data.formats.messages import Message
from engine.data.rows import Conversation
from engine.errors import InputError

DELIMITER = "QXJ7D"


class Span(NamedTuple):
    """The character range of an answer, from after its header to the end of its text or calls."""

    start: int
    end: int
    custom_ending: bool  # unlike a plain answer's, so it may hold its own end-of-turn token


class _Bounds(NamedTuple):
    """The position of a placeholder in its piece of the rendering."""

    start: int
    end: int
    prompt: str  # the piece as rendered up to this answer, with the generation prompt
    history: str  # the same without the generation prompt


def answer_spans(
    template: ChatTemplate, row: Conversation, turns: Sequence[int], text: str
) -> list[Span]:
    """Return the span of each of the given turns in `text`, which is the row's rendering."""
    has_several = sum(message["role"] == "assistant" for message in row.messages) > 1
    if has_several and (spans := _SpanFinder(template, row, text, is_divided=True).spans(turns)):
        return spans
    finder = _SpanFinder(template, row, text, is_divided=False)
    return [finder.single_span(turn) for turn in turns]


def _prefix_length(a: str, b: str) -> int:
    """Return the length of the common prefix of two strings."""
    if a.startswith(b) or b.startswith(a):
        return min(len(a), len(b))
    return bisect_left(range(len(a)), True, key=lambda i: a[: i + 1] != b[: i + 1])


def _unique_mark(mark: str, text: str) -> str:
    return next(x for count in range(len(text) + 1) if (x := mark + "0" * count) not in text)


class _SpanFinder:
    def __init__(self, template: ChatTemplate, row: Conversation, text: str, is_divided: bool):
        self.template, self.row, self.text, self.messages = template, row, text, row.messages
        self.probe, self.delimiter = _unique_mark(PROBE, text), _unique_mark(DELIMITER, text)
        if is_divided:
            self.messages = [
                x if x["role"] == "assistant" else with_texts(x, self._delimited)
                for x in row.messages
            ]

    def spans(self, turns: Sequence[int]) -> list[Span] | None:
        """Locate all answers at once; None if delimiters do not part them or alter the text."""
        try:
            real = self._pieces(self.messages)
            replaced = self._pieces(self._with_placeholders(turns))
        except InputError:
            return None
        places = [number for number, piece in enumerate(replaced) if self.probe in piece]
        if "".join(real) != self.text or len(real) != len(replaced) or len(places) != len(turns):
            return None
        offsets, bounds, spans = [0, *accumulate(map(len, real))], dict[str, _Bounds](), []
        for turn, place in zip(turns, places, strict=True):
            if (piece := replaced[place]) not in bounds:
                bounds[piece] = self._bounds(turn, piece)
            start, end, custom_ending = self._span(turn, real[place], piece, bounds[piece])
            spans.append(Span(offsets[place] + start, offsets[place] + end, custom_ending))
        return spans

    def single_span(self, turn: int) -> Span:
        (replaced,) = self._pieces(self._with_placeholders([turn]))
        if self.probe not in replaced:
            lost = "a tool call of message" if self._is_answered_call(turn) else "message"
            raise InputError(f"the chat template leaves out {lost} {turn}; see data.chat_template")
        span = self._span(turn, self.text, replaced, self._bounds(turn, replaced))
        if span.custom_ending and (following := self.messages[turn + 1 :]):
            changed = [*self.messages[: turn + 1], {**following[0], "content": self.probe}]
            (other,) = self._pieces([*changed, *following[1:]])
            if other.find(self.probe) in range(span.end):
                raise InputError(f"the chat template does not show where message {turn} ends")
        return span

    def _span(self, turn: int, real: str, replaced: str, bounds: _Bounds) -> Span:
        start, after = _prefix_length(real, replaced[: bounds.start]), replaced[bounds.end :]
        kept = _prefix_length(real[start:][::-1], after[::-1])
        # What a template puts between the header and the content, the model has to write too.
        if 0 < len(bounds.prompt) < start and real.startswith(bounds.prompt):
            between = real[len(bounds.prompt) : start]
            if bounds.prompt != bounds.history or between.isspace():
                start = len(bounds.prompt)
        return Span(start, len(real) - kept, kept < len(after) or self._is_answered_call(turn))

    def _bounds(self, turn: int, piece: str) -> _Bounds:
        before = self.messages[:turn]
        start, end = piece.index(self.probe), piece.rindex(self.probe) + len(self.probe)
        prompt = history = self._pieces(before, is_prompt=True)[-1] if turn else ""
        if self._is_answered_call(turn):
            # A call's markup is what it adds to a plain answer, each rendered as the last message.
            call, plain = (
                next((x for x in self._pieces([*before, last]) if self.probe in x), "")
                for last in (self._placeholder(turn), self._plain_placeholder(turn))
            )
            opening = call[_prefix_length(call, plain) : call.find(self.probe)]
            start -= _prefix_length(piece[:start][::-1], opening[::-1])
            end += _prefix_length(piece[end:], call.rpartition(self.probe)[2].rstrip())
        if turn and len(prompt) < start:
            history = self._pieces(before)[-1]
        return _Bounds(start, end, prompt, history)

    def _pieces(self, messages: Sequence[Message], is_prompt: bool = False) -> list[str]:
        tools, variables = self.row.tools, self.row.variables
        text = self.template.render(messages, tools, variables, open_answer=is_prompt)
        return text.split(self.delimiter)

    def _delimited(self, text: str) -> str:
        """Wrap a text in delimiters, leaving its whitespace outside for the template to trim."""
        core = text.strip()
        return text.replace(core, self.delimiter + core + self.delimiter, 1) if core else text

    def _with_placeholders(self, turns: Sequence[int]) -> list[Message]:
        messages = list(self.messages)
        for turn in turns:
            messages[turn] = self._placeholder(turn)
        return messages

    def _is_answered_call(self, turn: int) -> bool:
        following = self.messages[turn + 1 : turn + 2]
        return "tool_calls" in self.messages[turn] and any(x["role"] == "tool" for x in following)

    def _placeholder(self, turn: int) -> Message:
        """Return a turn's placeholder. Its calls stay, as many templates drop a lone result."""
        if not self._is_answered_call(turn):
            return self._plain_placeholder(turn)
        calls, arguments = self.messages[turn]["tool_calls"], {"key": self.probe}
        is_text = isinstance(calls[0]["function"]["arguments"], str)
        calls = [with_arguments(x, json.dumps(arguments) if is_text else arguments) for x in calls]
        return {**self._plain_placeholder(turn), "content": "", "tool_calls": calls}

    def _plain_placeholder(self, turn: int) -> Message:
        """Return a turn's placeholder without calls or reasoning, which belong to the answer."""
        message, parts = self.messages[turn], [{"type": "text", "text": self.probe}]
        kept = {key: message[key] for key in ("role", "name") if key in message}
        return kept | {"content": self.probe if isinstance(message["content"], str) else parts}
