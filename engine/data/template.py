"""Chat templates: rendering them as transformers does, and finding the answers in the result."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from engine.data.jinja import compiling, new_environment
from engine.data.messages import Message, text_of
from engine.errors import InputError
from engine.formats.tokenizer import SavedTemplate

Tools: TypeAlias = Sequence[Any] | None

GIVEN = ("messages", "tools", "add_generation_prompt")  # for each conversation

# Stand-ins for an answer. They differ at both ends, so no real answer can resemble both.
PROBES = ("\ue000", "\ue001")


def _shared_length(texts: Sequence[str]) -> int:
    """How many characters the texts begin with in common."""
    first, last = min(texts), max(texts)
    return bisect_left(range(len(first)), True, key=lambda i: first[: i + 1] != last[: i + 1])


class Span(NamedTuple):
    start: int
    end: int
    ends_otherwise: bool  # than a plain answer does, so it may hold its own end-of-turn token


def prints_date(template: SavedTemplate | None) -> bool:
    return template is not None and "strftime_now" in template.source


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        path: Path | None,
        day: date | None = None,
    ):
        environment, self._takes_parts = new_environment(), dict[str, bool]()
        # One moment for all rows, so that two renderings of a row always agree.
        environment.globals.update(special_tokens, strftime_now=(day or date.today()).strftime)
        with compiling(path):
            self._template = environment.from_string(source)
        self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy

    def render(
        self, messages: Sequence[Message], tools: Tools = None, *, open_answer: bool = False
    ) -> str:
        """With `open_answer`, the text ends in the header of the assistant's next turn."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=open_answer, tools=tools, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template rejects this conversation: {error}") from None

    def readable(self, message: Message) -> Message:
        """With its parts joined, if this template would print them as a list or not at all."""
        if isinstance(message["content"], str):
            return message
        if (role := message["role"]) not in self._takes_parts:
            self._takes_parts[role] = self._reads_parts_of(role)
        return message if self._takes_parts[role] else {**message, "content": text_of(message)}

    def _reads_parts_of(self, role: str) -> bool:
        roles = {"system": [role, "user"], "user": [role], "assistant": ["user", role]}

        def text(content: Any) -> str:
            turns = roles.get(role, ["user", "assistant", role])
            return self.render(
                [{"role": x, "content": content if x == role else "a"} for x in turns]
            )

        with suppress(InputError):
            one, two = ([{"type": "text", "text": x} for x in PROBES[:n]] for n in (1, 2))
            return text(one) == text(PROBES[0]) and PROBES[1] in text(two)
        return False

    def answer_span(self, messages: Sequence[Message], tools: Tools, turn: int, text: str) -> Span:
        """Where message `turn` lies in `text`, their rendering: from after its header to its end.

        It is found by what changes when the message is replaced. Searching for its words would
        fail where the question has them too, or the template trims them; and a shorter
        conversation need not render as a prefix of a longer one.
        """

        def replacing(number: int, message: Message) -> str:
            return self.render([*messages[:number], message, *messages[number + 1 :]], tools)

        first, second = (replacing(turn, _stand_in(messages[turn], probe)) for probe in PROBES)
        if first == second:
            raise InputError(f"the chat template leaves out message {turn}")
        start = _shared_length([text, first, second])
        after = _shared_length([rendering[start:][::-1] for rendering in (text, first, second)])
        end, ends_otherwise = len(text) - after, first[-after - 1] == second[-after - 1]
        if (ends_otherwise or "tool_calls" in messages[turn]) and turn + 1 < len(messages):
            following = replacing(turn + 1, {**messages[turn + 1], "content": PROBES[0]})
            if _shared_length([text, following]) < end:
                raise InputError(f"the chat template does not show where message {turn} ends")
        # What a template puts between the header and the content, the model has to write too.
        header = self.render(messages[:turn], tools, open_answer=True) if turn else ""
        if 0 < len(header) < start and text.startswith(header):
            is_space = text[len(header) : start].isspace()
            if is_space or header != self.render(messages[:turn], tools):
                start = len(header)
        return Span(start, end, ends_otherwise)

    def turn_ending(self, messages: Sequence[Message], tools: Tools, turn: int) -> str:
        """What follows message `turn` when it is the last."""
        text = self.render([*messages[:turn], _stand_in(messages[turn], PROBES[0])], tools)
        return text.rpartition(PROBES[0])[2]


def _stand_in(message: Message, probe: str) -> Message:
    """Without the calls and the reasoning, which are part of an answer."""
    return {key: message[key] for key in ("role", "name") if key in message} | {"content": probe}
