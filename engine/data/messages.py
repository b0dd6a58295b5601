"""Messages, tool calls and tools, brought into the form that chat templates expect."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from engine.data.records import LONGEST_ROW, TOO_LONG, Decimal, parse_json
from engine.errors import InputError, suggestion

Message: TypeAlias = Mapping[str, Any]

MOST_MESSAGES = 1000  # finding each answer renders them all
ROLES = ("system", "user", "assistant", "tool")
OTHER_ROLES = {
    **{"human": "user", "developer": "system"},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
SHAREGPT_KEYS = {"from": "role", "value": "content"}


def checked_text(value: Any, name: str) -> str:
    """A number is taken as it was written."""
    if type(value) is int or (isinstance(value, float) and math.isfinite(value)):
        return value.text if isinstance(value, Decimal) else str(value)
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {json.dumps(value, default=str)[:40]}")
    if len(value) > LONGEST_ROW:
        raise InputError(TOO_LONG)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds a broken character, at offset {error.start}") from None
    return value


def unpacked(value: Any, name: str) -> Any:
    """Tables, and some APIs, hold lists and objects as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_json(value)
    except InputError as error:
        raise InputError(f"{name} is {error.message}") from None


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def read_messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value := unpacked(value, name), list) or not value:
        raise InputError(f"{name} must be a list of objects with a role and a content")
    if len(value) > MOST_MESSAGES:
        raise InputError(f"the row has more than {MOST_MESSAGES:,} messages")
    return [_message(item, f"{name}[{number}]") for number, item in enumerate(value)]


def _message(item: Any, place: str) -> Message:
    pairs = item.items() if isinstance(item, dict) else ()
    message = {SHAREGPT_KEYS.get(key.lower(), key.lower()): x for key, x in pairs if x is not None}
    if "role" not in message:
        raise InputError(f"{place} must be an object with a role and a content")
    written = checked_text(message["role"], f"{place}.role").strip().lower()
    message["role"] = role = OTHER_ROLES.get(written, written)
    if role not in ROLES:
        hint = suggestion(written, ROLES)
        raise InputError(f"{place} has the unknown role '{item.get('role', written)}'; {hint}")
    for key in ("weight", "train", "loss"):
        if message.get(key) not in (None, role == "assistant"):
            raise InputError(f"{place}.{key} is not supported; see data.train_on")
    call = message.pop("content" if written == "function_call" else "function_call", None)
    if calls := message.pop("tool_calls", None) or call:
        if role != "assistant":
            raise InputError(f"{place} calls a tool, which only the assistant can")
        message["tool_calls"] = _tool_calls(calls, f"{place}.tool_calls")
        message.setdefault("content", "")
    if "content" not in message:
        raise InputError(f"{place}.content is missing; found {', '.join(message)}")
    message["content"] = _content(message["content"], f"{place}.content", role)
    return message


def _content(value: Any, place: str, role: str) -> str | list[dict[str, str]]:
    are_parts = isinstance(value, list) and all(isinstance(x, dict) and "type" in x for x in value)
    if role == "tool" and isinstance(value, dict | list) and not are_parts:
        value = json.dumps(value, ensure_ascii=False, default=str)
    if not are_parts:
        return checked_text(value, place)
    if other := next((part["type"] for part in value if part["type"] != "text"), None):
        raise InputError(f"{place} has a part of type '{other}'; only text can be trained")
    return [{"type": "text", "text": checked_text(x.get("text"), f"{place}.text")} for x in value]


def _functions(value: Any, place: str) -> list[dict[str, Any]]:
    """Each as {"type": "function", "function": {"name": ...}}."""
    value = unpacked(value, place)
    items = []
    for item in value if isinstance(value, list) else [value]:
        match item := unpacked(item, place):
            case {"function": {"name": str()}}:
                items.append(item)
            case {"name": str()}:
                function = {key: x for key, x in item.items() if key not in ("id", "type")}
                number = {"id": item["id"]} if "id" in item else {}
                items.append({**number, "type": "function", "function": function})
            case _:
                raise InputError(f"{place} must be a list of functions, each with a name")
    return items


def _tool_calls(value: Any, place: str) -> list[dict[str, Any]]:
    """Arguments that are left as text would be quoted a second time by most templates."""
    calls = []
    for call in _functions(value, place):
        function = dict(call["function"])
        keys = [key for key in ARGUMENT_KEYS if function.get(key) is not None]
        if not keys and (others := function.keys() - {"name", "id", "type", *ARGUMENT_KEYS}):
            raise InputError(
                f"a call in {place} has no arguments; found {', '.join(sorted(others))}"
            )
        arguments = unpacked((function.pop(keys[0]) if keys else None) or {}, f"{place}.arguments")
        if not isinstance(arguments, dict):
            raise InputError(f"the arguments in {place} must be an object")
        calls.append(call | {"function": function | {"arguments": arguments}})
    return calls


def read_tools(value: Any) -> list[Any] | None:
    """As they are written, since templates print them whole."""
    if not (tools := unpacked(value, "tools")):
        return None
    tools = [unpacked(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    _functions(tools, "tools")
    return tools


def function_names(items: Any) -> list[str]:
    return [item.get("function", item)["name"] for item in items or ()]
