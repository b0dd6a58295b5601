"""The parts of a message's content: text, reasoning, tool calls and their results."""

from collections.abc import Collection
from typing import Any

from engine.data.formats.dialects import METADATA, PART_KINDS, WRAPPERS
from engine.data.formats.masks import pop_flag
from engine.data.formats.tools import renamed
from engine.data.formats.unused_fields import MEDIA, ignore_hint, is_metadata
from engine.data.values import Fields, checked_text
from engine.errors import InputError

REASONING = "reasoning_content"


class Parts(list[Fields]):
    """A message's content as text parts. The type tells it from a tool result that is a list."""


def kind_and_body(part: Fields, place: str, ignored: Collection[str]) -> tuple[str | None, Any]:
    """Return a part's kind, from its `type` or else its key, and its content.

    For metadata, or a part whose type is in `ignored`, the kind is None and the content its name.
    """
    if "type" in part:
        name, body = str(part["type"]).lower(), {key: x for key, x in part.items() if key != "type"}
    elif not (names := [key for key in part if key not in METADATA]):
        return None, None
    elif "text" in part:
        name, body = "text", part
    else:
        name = next((key for key in names if key in PART_KINDS), names[0])
        _require_metadata({key: x for key, x in part.items() if key != name}, place)
        body = part[name]
    if name in ignored:
        return None, name
    if name not in PART_KINDS:
        problem = f"{place} has a part of type '{name}', and only text can be trained"
        raise InputError(f"{problem}; {ignore_hint(name)}")
    if not isinstance(body, dict):
        raise InputError(f"{place} has a part whose {name} is not an object")
    return "reasoning" if body.pop("thought", False) else PART_KINDS[name], body


def text_and_flag(body: Fields, place: str) -> list[Any]:
    """Return the text of a part, and whether it is trained: None, if it does not say."""
    wrapped = (x for key, x in body.items() if key.lower() in WRAPPERS and isinstance(x, dict))
    body = dict(next(wrapped, body))
    key = next((x for x in ("text", "content", REASONING) if x in body), "text")
    found = [checked_text(body.pop(key, None), f"{place}.text"), pop_flag(body, place)]
    _require_metadata(body, place)
    return found


def _require_metadata(keys: Fields, place: str) -> None:
    if key := next((key for key, value in keys.items() if not is_metadata(key, value)), None):
        problem = f"{place} has a part with '{key}', which nothing reads"
        raise InputError(f"{problem}; {ignore_hint(key)}")


def as_tool_message(body: Fields) -> Fields:
    """Convert a tool result that is given as a content part into a tool message."""
    message = {"role": "tool", "content": ""} | renamed(body)
    if "id" in message:
        message["tool_call_id"] = message.pop("id")
    match message["content"]:
        case [{"json": data}]:
            message["content"] = data
    return message


def are_parts(result: Any) -> bool:
    """Return whether a tool result is a list of content parts rather than plain data."""

    def is_part(item: Any) -> bool:
        match item:
            case {"type": str(kind)} if kind in MEDIA:
                return True
            case {"text": str()}:
                is_text = PART_KINDS.get(str(item.get("type", "text"))) == "text"
                return is_text and item.keys() <= {"type", "text", *METADATA}
        return False

    return isinstance(result, list) and bool(result) and all(map(is_part, result))
