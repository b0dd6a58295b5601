"""Parsing of chat messages in any dialect into the form that chat templates expect."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from engine.data.formats import masks, parts
from engine.data.formats.dialects import ANSWERING, CALL, KEY_NAMES, ROLE_NAMES, ROLES
from engine.data.formats.masks import PART_MASKS, TRAIN, TRAIN_PROMPT
from engine.data.formats.parts import REASONING, Parts
from engine.data.formats.tools import read_calls
from engine.data.formats.unused_fields import ignore_hint
from engine.data.values import Fields, checked_text, is_absent, is_empty, unpack_json
from engine.errors import InputError, suggestion

Message: TypeAlias = Mapping[str, Any]

MAX_MESSAGES = 1000
REASONING_KEYS = (REASONING, "thinking", "reasoning")  # where templates look for reasoning
STANDARD_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}
STANDARD_KEYS |= {TRAIN, PART_MASKS, TRAIN_PROMPT}
THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.S)


def text_of(message: Message) -> str:
    """Return a message's text. A tool's result that is an object or a list has none."""
    if isinstance(content := message["content"], Parts):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else ""


@dataclass
class MessageReader:
    """A parser of message lists, which drops the keys that the user chose to ignore."""

    ignored: Collection[str] = ()
    seen_ignored: set[str] = field(default_factory=set)  # the ignored keys that occurred

    def __call__(self, value: Any, name: str) -> list[Message]:
        if not isinstance(value := unpack_json(value, name), list) or not value:
            raise InputError(f"{name} must be a list of objects with a role and a content")
        if len(value) > MAX_MESSAGES:
            raise InputError(f"the row has more than {MAX_MESSAGES:,} messages")
        messages: list[Message] = []
        for number, item in enumerate(value):
            for message in self._messages(item, f"{name}[{number}]"):
                if message["role"] == CALL:
                    has_turn = bool(messages) and messages[-1]["role"] == "assistant"
                    message = _with_calls(messages.pop() if has_turn else None, message)
                messages.append(message)
        return messages

    def _keys(self, item: Any, place: str) -> Fields:
        """Return an object's entries under their standard names, without null or ignored ones."""
        item, keys = unpack_json(item, place), dict[str, Any]()
        for written, value in item.items() if isinstance(item, dict) else ():
            name = KEY_NAMES.get(key := str(written).lower(), key)
            if name not in ("role", "content") and (key in self.ignored or name in self.ignored):
                self.seen_ignored.update((key, name))
            elif not is_absent(value):
                if name not in keys or is_empty(keys[name]):
                    keys[name] = value
                elif not is_empty(value) and value != keys[name]:
                    raise InputError(f"{place} has both {name} and {written}, which differ")
        return keys

    def _messages(self, item: Any, place: str) -> list[Fields]:
        """Parse one item into a message, or into several if its parts hold tool results."""
        match item:
            case {"role": "system" | "user" | "assistant", "content": str(text)} if len(item) == 2:
                checked_text(text, f"{place}.content")
                return [item]
        message = self._keys(item, place)
        if "role" not in message:
            raise InputError(f"{place} must be an object with a role and a content")
        written = checked_text(message["role"], f"{place}.role").strip().lower()
        message["role"] = role = ROLE_NAMES.get(written, written)
        if role not in (*ROLES, CALL):
            hint = suggestion(written, ROLES)
            raise InputError(f"{place} has the unknown role '{written}'; {hint}")
        if "content" not in message and "text" in message:
            message["content"] = message.pop("text")
        masks.pop_turn_flag(message, place)
        if role == CALL:
            _take_call(message, place)
        if not is_empty(calls := message.pop("tool_calls", None)):
            message["tool_calls"] = read_calls(calls, f"{place}.tool_calls")
            message.setdefault("content", "")
        if not is_empty(reasoning := message.pop(REASONING, None)):
            message[REASONING] = checked_text(reasoning, f"{place}.{REASONING}")
        if "content" not in message:
            raise InputError(f"{place}.content is missing; found {', '.join(message)}")
        results = list(self._take_parts(message, f"{place}.content"))
        masks.pop_character_masks(message, place)
        key = "tool_calls" if "tool_calls" in message else REASONING
        if key in message and role not in ANSWERING:
            raise InputError(f"{place} has {key}, which only the assistant can; {ignore_hint(key)}")
        return results if results and is_empty(message["content"]) else [*results, message]

    def _take_parts(self, message: Fields, place: str) -> Iterator[Fields]:
        """Leave only text in a message's content, and yield each tool's result as a message."""
        content, role = message["content"], message["role"]
        is_data = isinstance(content, dict | list) and not parts.are_parts(content)
        if role == "tool" and is_data:
            return
        if not isinstance(content, list):
            message["content"] = checked_text(content, place)
            return
        segments = []
        for item in content:
            if not isinstance(item, str | dict):
                raise InputError(f"{place} must be a string, or a list of parts")
            keys = self._keys({"text": item} if isinstance(item, str) else item, place)
            kind, body = parts.kind_and_body(keys, place, self.ignored)
            if kind is None:
                self.seen_ignored.add(body)
            elif kind == "text":
                segments.append(parts.text_and_flag(body, place))
            elif kind == CALL:
                message["tool_calls"] = [*message.get("tool_calls", ()), *read_calls(body, place)]
            elif kind == "tool_result":
                yield from self._messages(parts.as_tool_message(body), place)
            elif kind == "reasoning" and REASONING in self.ignored:
                self.seen_ignored.add(REASONING)
            elif kind == "reasoning":
                text, is_trained = parts.text_and_flag(body, place)
                if is_trained is False:
                    raise InputError(f"{place} masks its reasoning; only text can be masked")
                message[REASONING] = message.get(REASONING, "") + text
        message["content"] = Parts({"type": "text", "text": text} for text, _ in segments) or ""
        masks.set_part_masks(message, segments)


def _take_call(message: Fields, place: str) -> None:
    """Move the content of a tool-call message into its tool_calls, leaving any reasoning."""
    call = message.pop("content", None)
    if isinstance(call, str) and (thought := THINK_BLOCK.match(call)):
        message["content"], call = thought[0], call[thought.end() :]
    if is_empty(call):
        raise InputError(f"{place} must hold a call of a tool")
    message["tool_calls"] = call


def _with_calls(turn: Message | None, calls: Message) -> Fields:
    """Merge a tool-call message into the assistant turn before it, or make it such a turn."""
    if turn is None:
        return {**calls, "role": "assistant"}
    if calls["content"] or turn.get(TRAIN) != calls.get(TRAIN):
        raise InputError("a tool call has its own mask or reasoning, separate from its turn's")
    return {**calls, **turn, "tool_calls": [*turn.get("tool_calls", ()), *calls["tool_calls"]]}
