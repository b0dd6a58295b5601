"""Conversion of messages to the value types that a given chat template can print."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from engine.data.chat.template import PROBE, ChatTemplate
from engine.data.formats.messages import REASONING_KEYS, THINK_BLOCK, Message, text_of
from engine.data.formats.parts import REASONING, Parts
from engine.data.rows import Conversation
from engine.data.values import Fields, JsonObject
from engine.errors import InputError

SAMPLE_ID = "a1b2c3d4e"  # Mistral's templates insist on nine characters
SAMPLE_OBJECT = {"key": PROBE}


class MessageAdapter:
    """A converter of messages to the value types that a template takes, found from samples.

    Templates differ in whether they take text or parts, and objects or JSON text. Given the wrong
    type, one fails, prints nothing, or prints Python's notation.
    """

    def __init__(self, template: ChatTemplate):
        self._template = template
        self._reasoning_keys = [key for key in REASONING_KEYS if key in template.keys]
        self._takes_parts = cache(self._prints_parts)

    def __call__(self, row: Conversation) -> Conversation:
        if all(len(x) == 2 and type(x["content"]) is str for x in row.messages):
            return row
        # Phi-4-mini's template takes them in the system message.
        has_tools = "tools" in row.messages[0] and "tools" in self._template.keys
        messages = list(map(self._message, row.messages))
        return replace(row, messages=messages, tools=None if has_tools else row.tools)

    def _message(self, original: Message) -> Message:
        message, content = dict(original), original["content"]
        if isinstance(content, Parts) and not self._takes_parts(message["role"]):
            message["content"] = text_of(message)
        elif not isinstance(content, str | Parts) and not self._takes_object_results:
            message["content"] = _json_text(content)
        if "tool_calls" in message:
            self._adapt_calls(message)
        if REASONING in message:
            message |= dict.fromkeys(self._reasoning_keys, message[REASONING])
        return message

    def _adapt_calls(self, message: Fields) -> None:
        text = text_of(message)
        if self._reasoning_keys and REASONING not in message and (block := THINK_BLOCK.match(text)):
            message[REASONING], message["content"] = block[1].strip(), text[block.end() :].strip()
        if self._takes_text_arguments:
            calls = message["tool_calls"]
            texts = [_json_text(call["function"]["arguments"]) for call in calls]
            message["tool_calls"] = list(map(with_arguments, calls, texts))

    @cached_property
    def _takes_text_arguments(self) -> bool:
        """Whether tool arguments must be JSON text, which most templates would quote again."""
        if self._prints(_tool_chat(SAMPLE_OBJECT, "a")):
            return False
        return self._prints(_tool_chat(json.dumps(SAMPLE_OBJECT), "a"))

    @cached_property
    def _takes_object_results(self) -> bool:
        arguments = "{}" if self._takes_text_arguments else {}
        return self._prints(_tool_chat(arguments, SAMPLE_OBJECT))

    def _prints(self, messages: list[Message]) -> bool:
        with suppress(InputError):
            text = self._template.render(messages)
            return PROBE in text and repr(SAMPLE_OBJECT) not in text
        return False

    def _prints_parts(self, role: str) -> bool:
        roles = {"system": [role, "user"], "user": [role], "assistant": ["user", role]}

        def text(content: Any) -> str:
            if role == "tool":
                return self._template.render(_tool_chat({}, content))
            messages = [{"role": x, "content": content if x == role else "a"} for x in roles[role]]
            return self._template.render(messages)

        with suppress(InputError):
            one, two = ([{"type": "text", "text": x} for x in ("a", PROBE)[:n]] for n in (1, 2))
            return text(one) == text("a") and PROBE in text(two)
        return False


def _tool_chat(arguments: Any, result: Any) -> list[Message]:
    function = {"name": "f", "arguments": arguments}
    call = {"id": SAMPLE_ID, "type": "function", "function": function}
    return [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": SAMPLE_ID, "name": "f", "content": result},
    ]


def with_arguments(call: Fields, arguments: Any) -> Fields:
    return call | {"function": call["function"] | {"arguments": arguments}}


def with_texts(message: Message, change: Callable[[str], str]) -> Message:
    """Return a copy of a message with `change` applied to each text of its content."""
    if isinstance(content := message["content"], Parts):
        return {**message, "content": Parts(x | {"text": change(x["text"])} for x in content)}
    return {**message, "content": change(content)} if isinstance(content, str) else message


def _json_text(value: Any) -> str:
    if isinstance(value, JsonObject):
        return value.text
    return json.dumps(value, ensure_ascii=False, default=str)
