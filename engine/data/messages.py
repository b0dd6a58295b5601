"""Messages in any dialect, brought into the form that chat templates expect."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from engine.data import masks, parts
from engine.data.dialects import ANSWERING, CALL, KEY_NAMES, ROLE_NAMES, ROLES
from engine.data.masks import SEGMENTS, TRAIN, TRAIN_PROMPT
from engine.data.parts import REASONING, Parts
from engine.data.tools import read_calls
from engine.data.unread import ignoring
from engine.data.values import Fields, checked_text, is_absent, is_empty, unpacked
from engine.errors import InputError, suggestion

Message: TypeAlias = Mapping[str, Any]

MOST_MESSAGES = 1000
REASONING_KEYS = (REASONING, "thinking", "reasoning")  # under which templates read it
OUR_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}
OUR_KEYS |= {TRAIN, SEGMENTS, TRAIN_PROMPT}
THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.S)


def text_of(message: Message) -> str:
    """Return a message's text. A tool's result that is an object or a list has none."""
    if isinstance(content := message["content"], Parts):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else ""


@dataclass
class MessageReader:
    """Reads lists of messages, leaving out the keys that the user chose to ignore."""

    ignored: Collection[str] = ()
    met: set[str] = field(default_factory=set)  # of those keys

    def __call__(self, value: Any, name: str) -> list[Message]:
        if not isinstance(value := unpacked(value, name), list) or not value:
            raise InputError(f"{name} must be a list of objects with a role and a content")
        if len(value) > MOST_MESSAGES:
            raise InputError(f"the row has more than {MOST_MESSAGES:,} messages")
        messages: list[Message] = []
        for number, item in enumerate(value):
            for message in self._messages(item, f"{name}[{number}]"):
                if message["role"] == CALL:
                    has_turn = bool(messages) and messages[-1]["role"] == "assistant"
                    message = _with_calls(messages.pop() if has_turn else None, message)
                messages.append(message)
        return messages

    def _keys(self, item: Any, place: str) -> Fields:
        """Return an object's entries under our names, but for those that are null or ignored."""
        item, keys = unpacked(item, place), dict[str, Any]()
        for written, value in item.items() if isinstance(item, dict) else ():
            ours = KEY_NAMES.get(key := str(written).lower(), key)
            if ours not in ("role", "content") and (key in self.ignored or ours in self.ignored):
                self.met.update((key, ours))
            elif not is_absent(value):
                if ours not in keys or is_empty(keys[ours]):
                    keys[ours] = value
                elif not is_empty(value) and value != keys[ours]:
                    raise InputError(f"{place} has both {ours} and {written}, which differ")
        return keys

    def _messages(self, item: Any, place: str) -> list[Fields]:
        """Return one message; or several, where it holds the results of tools as parts."""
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
        masks.take_turns_flag(message, place)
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
        masks.take_character_masks(message, place)
        key = "tool_calls" if "tool_calls" in message else REASONING
        if key in message and role not in ANSWERING:
            raise InputError(f"{place} has {key}, which only the assistant can; {ignoring(key)}")
        return results if results and is_empty(message["content"]) else [*results, message]

    def _take_parts(self, message: Fields, place: str) -> Iterator[Fields]:
        """Leave only text in a message's content, and yield each tool's result as a message."""
        content, role = message["content"], message["role"]
        if role == "tool" and isinstance(content, dict | list) and not parts.are_parts(content):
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
                self.met.add(body)
            elif kind == "text":
                segments.append(parts.text_and_flag(body, place))
            elif kind == CALL:
                message["tool_calls"] = [*message.get("tool_calls", ()), *read_calls(body, place)]
            elif kind == "tool_result":
                yield from self._messages(parts.as_tool_message(body), place)
            elif kind == "reasoning" and REASONING in self.ignored:
                self.met.add(REASONING)
            elif kind == "reasoning":
                text, is_trained = parts.text_and_flag(body, place)
                if is_trained is False:
                    raise InputError(f"{place} masks its reasoning, which only text parts can be")
                message[REASONING] = message.get(REASONING, "") + text
        message["content"] = Parts({"type": "text", "text": text} for text, _ in segments) or ""
        masks.set_segments(message, segments)


def _take_call(message: Fields, place: str) -> None:
    """Turn the content of a message that is a call into its tool_calls. Reasoning stays."""
    call = message.pop("content", None)
    if isinstance(call, str) and (thought := THINK_BLOCK.match(call)):
        message["content"], call = thought[0], call[thought.end() :]
    if is_empty(call):
        raise InputError(f"{place} must hold a call of a tool")
    message["tool_calls"] = call


def _with_calls(turn: Message | None, calls: Message) -> Fields:
    """Return an assistant turn that ends in the calls of a message of their own."""
    if turn is None:
        return {**calls, "role": "assistant"}
    if calls["content"] or turn.get(TRAIN) != calls.get(TRAIN):
        raise InputError("a call has a mask or reasoning apart from the turn that it is part of")
    return {**calls, **turn, "tool_calls": [*turn.get("tool_calls", ()), *calls["tool_calls"]]}
