"""Finding where each answer lies in a rendered conversation.

An answer is found by what changes when a stand-in replaces it. Searching for its words would fail
where the question has them too, or the template trims them; and a shorter conversation need not
render as a prefix of a longer one.

So that the time stays linear in the number of turns, all answers are replaced at once. A delimiter
around the text of each other message divides both renderings into pieces with one answer each.
"""

import json
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from engine.data.message_forms import with_arguments, with_texts
from engine.data.messages import Message
from engine.data.rows import Conversation
from engine.data.template import PROBE, ChatTemplate
from engine.errors import InputError

DELIMITER = "QXJ7D"


class Span(NamedTuple):
    """An answer's characters, from after its header to the end of its text or its calls."""

    start: int
    end: int
    ends_otherwise: bool  # than a plain answer does, so it may hold its own end-of-turn token


class _Bounds(NamedTuple):
    """Where a stand-in lies in its piece."""

    start: int
    end: int
    prompt: str  # what the piece would be if the model were asked for this answer
    unasked: str  # the same without the generation prompt


def answer_spans(
    template: ChatTemplate, row: Conversation, turns: Sequence[int], text: str
) -> list[Span]:
    """Return the span of each of these turns in `text`, which is the row's rendering."""
    has_several = sum(message["role"] == "assistant" for message in row.messages) > 1
    if has_several and (spans := _Finder(template, row, text, is_divided=True).spans(turns)):
        return spans
    finder = _Finder(template, row, text, is_divided=False)
    return [finder.span_alone(turn) for turn in turns]


def shared_length(a: str, b: str) -> int:
    """Return how many characters two texts begin with in common."""
    if a.startswith(b) or b.startswith(a):
        return min(len(a), len(b))
    return bisect_left(range(len(a)), True, key=lambda i: a[: i + 1] != b[: i + 1])


def _unused(mark: str, text: str) -> str:
    return next(x for count in range(len(text) + 1) if (x := mark + "0" * count) not in text)


class _Finder:
    def __init__(self, template: ChatTemplate, row: Conversation, text: str, is_divided: bool):
        self.template, self.row, self.text, self.messages = template, row, text, row.messages
        self.probe, self.delimiter = _unused(PROBE, text), _unused(DELIMITER, text)
        if is_divided:
            self.messages = [
                x if x["role"] == "assistant" else with_texts(x, self._delimited)
                for x in row.messages
            ]

    def spans(self, turns: Sequence[int]) -> list[Span] | None:
        """None if the delimiters do not set these answers apart, or change what is rendered."""
        try:
            real, replaced = self._pieces(self.messages), self._pieces(self._replacing(turns))
        except InputError:
            return None
        places = [number for number, piece in enumerate(replaced) if self.probe in piece]
        if "".join(real) != self.text or len(real) != len(replaced) or len(places) != len(turns):
            return None
        offsets, bounds, spans = [0, *accumulate(map(len, real))], dict[str, _Bounds](), []
        for turn, place in zip(turns, places, strict=True):
            if (piece := replaced[place]) not in bounds:
                bounds[piece] = self._bounds(turn, piece)
            start, end, ends_otherwise = self._span(turn, real[place], piece, bounds[piece])
            spans.append(Span(offsets[place] + start, offsets[place] + end, ends_otherwise))
        return spans

    def span_alone(self, turn: int) -> Span:
        (replaced,) = self._pieces(self._replacing([turn]))
        if self.probe not in replaced:
            lost = "a tool call of message" if self._is_answered_call(turn) else "message"
            raise InputError(f"the chat template leaves out {lost} {turn}; see data.chat_template")
        span = self._span(turn, self.text, replaced, self._bounds(turn, replaced))
        if span.ends_otherwise and (following := self.messages[turn + 1 :]):
            changed = [*self.messages[: turn + 1], {**following[0], "content": self.probe}]
            (other,) = self._pieces([*changed, *following[1:]])
            if other.find(self.probe) in range(span.end):
                raise InputError(f"the chat template does not show where message {turn} ends")
        return span

    def _span(self, turn: int, real: str, replaced: str, bounds: _Bounds) -> Span:
        start, after = shared_length(real, replaced[: bounds.start]), replaced[bounds.end :]
        kept = shared_length(real[start:][::-1], after[::-1])
        # What a template puts between the header and the content, the model has to write too.
        if 0 < len(bounds.prompt) < start and real.startswith(bounds.prompt):
            between = real[len(bounds.prompt) : start]
            if bounds.prompt != bounds.unasked or between.isspace():
                start = len(bounds.prompt)
        return Span(start, len(real) - kept, kept < len(after) or self._is_answered_call(turn))

    def _bounds(self, turn: int, piece: str) -> _Bounds:
        before = self.messages[:turn]
        start, end = piece.index(self.probe), piece.rindex(self.probe) + len(self.probe)
        prompt = unasked = self._pieces(before, open_answer=True)[-1] if turn else ""
        if self._is_answered_call(turn):
            # Its notation is what it has that a plain answer has not, as the last message.
            call, plain = (
                next((x for x in self._pieces([*before, last]) if self.probe in x), "")
                for last in (self._stand_in(turn), self._plain_stand_in(turn))
            )
            opening = call[shared_length(call, plain) : call.find(self.probe)]
            start -= shared_length(piece[:start][::-1], opening[::-1])
            end += shared_length(piece[end:], call.rpartition(self.probe)[2].rstrip())
        if turn and len(prompt) < start:
            unasked = self._pieces(before)[-1]
        return _Bounds(start, end, prompt, unasked)

    def _pieces(self, messages: Sequence[Message], open_answer: bool = False) -> list[str]:
        tools, variables = self.row.tools, self.row.variables
        text = self.template.render(messages, tools, variables, open_answer=open_answer)
        return text.split(self.delimiter)

    def _delimited(self, text: str) -> str:
        """Spaces stay outside, where the template can trim them."""
        core = text.strip()
        return text.replace(core, self.delimiter + core + self.delimiter, 1) if core else text

    def _replacing(self, turns: Sequence[int]) -> list[Message]:
        messages = list(self.messages)
        for turn in turns:
            messages[turn] = self._stand_in(turn)
        return messages

    def _is_answered_call(self, turn: int) -> bool:
        following = self.messages[turn + 1 : turn + 2]
        return "tool_calls" in self.messages[turn] and any(x["role"] == "tool" for x in following)

    def _stand_in(self, turn: int) -> Message:
        """Many templates reject or drop a result that follows no call, so those calls stay."""
        if not self._is_answered_call(turn):
            return self._plain_stand_in(turn)
        calls, arguments = self.messages[turn]["tool_calls"], {"key": self.probe}
        is_text = isinstance(calls[0]["function"]["arguments"], str)
        calls = [with_arguments(x, json.dumps(arguments) if is_text else arguments) for x in calls]
        return {**self._plain_stand_in(turn), "content": "", "tool_calls": calls}

    def _plain_stand_in(self, turn: int) -> Message:
        """The turn without the calls and the reasoning, which are part of an answer."""
        message = self.messages[turn]
        content = (
            self.probe
            if isinstance(message["content"], str)
            else [{"type": "text", "text": self.probe}]
        )
        return {key: message[key] for key in ("role", "name") if key in message} | {
            "content": content
        }
