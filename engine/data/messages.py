"""Messages in any dialect, brought into the form that chat templates expect."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from engine.data.dialects import (
    CALL,
    KEY_NAMES,
    MASKS,
    METADATA,
    PART_KINDS,
    ROLE_NAMES,
    ROLES,
    WRAPPERS,
)
from engine.data.tools import read_calls, renamed
from engine.data.unread import MEDIA, ignoring, is_metadata
from engine.data.values import Fields, checked_text, is_absent, is_empty, unpacked
from engine.errors import InputError, suggestion

Message: TypeAlias = Mapping[str, Any]

MOST_MESSAGES = 1000
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")  # under which templates read it
TRAIN = "train"  # False on an answer, or on a part of one, that is not trained
OUR_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", TRAIN, *REASONING_KEYS}
THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.S)


def parts_of(message: Message) -> list[Fields]:
    """Return a message's text parts. A tool's result that is JSON has none."""
    content = message["content"]
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, Parts) else []


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(x["text"] for x in parts_of(message))


class Parts(list[Fields]):
    """A message's content in text parts, which tells it from a tool's result that is a list."""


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
        message = self._keys(item, place)
        if "role" not in message:
            raise InputError(f"{place} must be an object with a role and a content")
        written = checked_text(message["role"], f"{place}.role").strip().lower()
        message["role"] = role = ROLE_NAMES.get(written, written)
        if role not in (*ROLES, CALL):
            raise InputError(
                f"{place} has the unknown role '{written}'; {suggestion(written, ROLES)}"
            )
        if len(message) == 2 and type(message.get("content")) is str and role != CALL:
            checked_text(message["content"], f"{place}.content")
            return [message]
        if "content" not in message and "text" in message:
            message["content"] = message.pop("text")
        if not _is_trained(message, role, place):
            message[TRAIN] = False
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
        for key in ("tool_calls", REASONING) if role not in ("assistant", CALL) else ():
            if key in message:
                raise InputError(
                    f"{place} has {key}, which only the assistant can; {ignoring(key)}"
                )
        return results if results and is_empty(message["content"]) else [*results, message]

    def _take_parts(self, message: Fields, place: str) -> Iterator[Fields]:
        """Leave only text in a message's content, and yield each tool's result as a message."""
        content, role = message["content"], message["role"]
        if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
            return
        if not isinstance(content, list):
            message["content"] = checked_text(content, place)
            return
        parts = Parts()
        for item in content:
            kind, body = _opened(
                self._keys({"text": item} if type(item) is str else item, place), place
            )
            if kind == CALL:
                message["tool_calls"] = [*message.get("tool_calls", ()), *read_calls(body, place)]
            elif kind == "tool_result":
                yield from self._messages(_as_result(body), place)
            elif kind == "reasoning" and REASONING in self.ignored:
                self.met.add(REASONING)
            elif kind == "reasoning":
                message[REASONING] = (
                    message.get(REASONING, "") + _text_part(body, role, place)["text"]
                )
            elif kind == "text":
                parts.append(_text_part(body, role, place))
        if (
            parts
            and not any(part.get(TRAIN, True) for part in parts)
            and "tool_calls" not in message
        ):
            message[TRAIN] = False
        message["content"] = parts or ""


def _is_trained(keys: Fields, role: str, place: str) -> bool:
    """Take the loss masks out of a message or a part, and return what they say."""
    is_answer, flags = role in ("assistant", CALL), []
    for key in [key for key in keys if key in MASKS]:
        if (value := keys.pop(key)) not in (0, 1):
            problem = f"{place}.{key} must be 0 or 1, as a turn is trained or not"
            raise InputError(f"{problem}; {ignoring(key)}")
        flags.append(bool(value) == MASKS[key])
        if flags[-1] and not is_answer:
            problem = (
                f"{place}.{key} asks to train a {role} turn, which only data.train_on: all does"
            )
            raise InputError(f"{problem}; {ignoring(key)}")
    return all(flags) or not is_answer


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


def _are_parts(result: Any) -> bool:
    """Whether a tool's result is in parts, and not its own data."""

    def is_part(item: Any) -> bool:
        match item:
            case {"type": str(kind)} if kind in MEDIA:
                return True
            case {"text": str()}:
                is_text = PART_KINDS.get(str(item.get("type", "text"))) == "text"
                return is_text and item.keys() <= {"type", "text", *METADATA}
        return False

    return isinstance(result, list) and bool(result) and all(map(is_part, result))


def _opened(part: Fields, place: str) -> tuple[str | None, Any]:
    """Return the kind of a part, which is its `type` or else its key, and what it holds."""
    if not part:
        raise InputError(f"{place} must be a string, or a list of parts")
    if "type" in part:
        name, body = str(part["type"]), {key: x for key, x in part.items() if key != "type"}
    elif "tool_calls" in part:
        return CALL, part["tool_calls"]
    elif not (names := [key for key, x in part.items() if not is_metadata(key, x)]):
        return None, None
    else:
        name = next((key for key in names if key in PART_KINDS), names[0])
        body = part if name == "text" else part[name]
    if name not in PART_KINDS:
        raise InputError(f"{place} has a part of type '{name}'; only text can be trained")
    if not isinstance(body, dict):
        raise InputError(f"{place} has a part whose {name} is not an object")
    return "reasoning" if body.pop("thought", False) else PART_KINDS[name], body


def _text_part(body: Fields, role: str, place: str) -> Fields:
    body = dict(next((x for key, x in body.items() if key.lower() in WRAPPERS), body))
    key = next((x for x in ("text", "content", REASONING) if x in body), "text")
    part: Fields = {"type": "text", "text": checked_text(body.pop(key, None), f"{place}.text")}
    if not _is_trained(body, role, place):
        part[TRAIN] = False
    if unread := next((key for key, x in body.items() if not is_metadata(key, x)), None):
        raise InputError(
            f"{place} has a part with '{unread}', which nothing reads; {ignoring(unread)}"
        )
    return part


def _as_result(body: Fields) -> Fields:
    result = {"role": "tool", "content": ""} | renamed(body)
    if "id" in result:
        result["tool_call_id"] = result.pop("id")
    match result["content"]:
        case [{"json": data}]:
            result["content"] = data
    return result
