"""Chat templates: rendering them as transformers does, and finding the answers in the result."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.data.rows import Message
from engine.errors import InputError

# Stand-ins for an answer. They differ at both ends, so no real answer can resemble both.
PROBES = ("\ue000", "\ue001")


class _GenerationTag(Extension):
    """Some templates mark answers with {% generation %}. It prints its body unchanged."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _shared_length(texts: Sequence[str]) -> int:
    """How many characters the texts begin with in common."""
    first, last = min(texts), max(texts)
    return bisect_left(range(len(first)), True, key=lambda i: first[: i + 1] != last[: i + 1])


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], path: Path | None):
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        # One moment for all rows, so that two renderings of a row always agree.
        environment.globals.update(
            special_tokens, raise_exception=_refuse, strftime_now=datetime.now().strftime
        )
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(
                f"the chat template is not valid Jinja: {error.message}", path
            ) from None

    def render(self, messages: Sequence[Message], *, open_answer: bool = False) -> str:
        """With `open_answer`, the text ends in the header of the assistant's next turn."""
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=open_answer, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template rejects this conversation: {error}") from None

    def answer_span(self, messages: Sequence[Message], turn: int, text: str) -> tuple[int, int]:
        """Where message `turn` lies in `text`, their rendering: from after its header to its end.

        It is found by what changes when the message is replaced. Searching for its words would
        fail where the question has them too, or the template trims them; and a shorter
        conversation need not render as a prefix of a longer one.
        """
        probes = [
            self.render(
                [*messages[:turn], {**messages[turn], "content": probe}, *messages[turn + 1 :]]
            )
            for probe in PROBES
        ]
        if probes[0] == probes[1]:
            raise InputError(f"the chat template leaves out message {turn}")
        start = _shared_length([text, *probes])
        end = len(text) - _shared_length([rendering[start:][::-1] for rendering in (text, *probes)])
        # What a template puts between the header and the content, the model has to write too.
        header = self.render(messages[:turn], open_answer=True) if turn else ""
        if header and text.startswith(header) and header != self.render(messages[:turn]):
            start = min(start, len(header))
        return start, end

    def turn_ending(self, messages: Sequence[Message], turn: int) -> str:
        """What follows message `turn` when it is the last."""
        text = self.render([*messages[:turn], {**messages[turn], "content": PROBES[0]}])
        return text.rpartition(PROBES[0])[2]
