"""The values in a data file's fields: JSON, text, and cells that only look like text."""

import decimal
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

from engine.errors import InputError

Fields: TypeAlias = dict[str, Any]

LONGEST_ROW = 4 << 20  # characters: about a million tokens
MAX_DEPTH = 100  # of lists and objects within each other
TOO_LONG = f"the row has more than {LONGEST_ROW:,} characters"
TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep, or holds too long a number"


class Decimal(float):
    """A number that remembers how it was written, as an answer of 1.50 is not one of 1.5."""

    def __init__(self, text: str):
        self.text = text


class JsonObject(dict[str, Any]):
    """An object that was stored as JSON text, and remembers that text."""

    text: str


class ErrorCell(str):
    """A table's cell in which a spreadsheet or pandas wrote that it had no value."""


class DecimalComma(str):
    """A table's cell that holds a number with a decimal comma, such as 1.234,5."""

    def __float__(self) -> float:
        return float(self.replace(".", "").replace(",", "."))


def _without_repeats(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        twice = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise InputError(f"the field '{twice}' appears twice")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Decimal, strict=False)


def parse_json(text: str) -> Any:
    try:
        return shallow(DECODER.decode(text), text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(TOO_DEEP) from None


def shallow(value: Any, text: str) -> Any:
    """Return the value that was parsed from `text`, unless it is nested too deeply."""
    level = [value] if text.count("[") + text.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH + 1):
        if not (level := [x for x in level if isinstance(x, dict | list)]):
            return value
        level = [item for x in level for item in (x.values() if isinstance(x, dict) else x)]
    raise InputError(TOO_DEEP)


def remembering(value: Any, text: str) -> Any:
    """Return the value that was parsed from `text`; an object as a JsonObject."""
    if isinstance(value, dict):
        value = JsonObject(value)
        value.text = text
    return value


def unpacked(value: Any, name: str) -> Any:
    """Parse a list or an object that is held as JSON text, as tables and some APIs hold them."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", '"{')):
        return value
    try:
        parsed = parse_json(value)
    except InputError as error:
        raise InputError(f"{name} is {error.message}") from None
    return unpacked(parsed, name) if isinstance(parsed, str) else remembering(parsed, value)


def checked_text(value: Any, name: str) -> str:
    """Return a field's value as text. A number is taken as it was written."""
    if type(value) is not str:
        value = _as_text(value, name)
    if len(value) > LONGEST_ROW:
        raise InputError(TOO_LONG)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds a broken character, at offset {error.start}") from None
    return str(value)


def _as_text(value: Any, name: str) -> str:
    match value:
        case ErrorCell():
            problem = f"{name} is {value}, which a spreadsheet or pandas writes for a missing value"
            raise InputError(f"{problem}; mend the cell, or use JSON Lines if that is the text")
        case JsonObject() | Decimal():
            return value.text
        case str() | int() | float() | decimal.Decimal() if not isinstance(
            value, bool
        ) and not is_absent(value):
            return str(value)
    raise InputError(f"{name} must be a string, not {json.dumps(value, default=str)[:40]}")


def is_absent(value: Any) -> bool:
    """Whether a value is null, or the NaN that pandas writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing, also as a table's cell spells that."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, dict):
        return all(map(is_absent, value.values()))
    return not value if isinstance(value, list) else is_absent(value)


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string that a value holds, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def field_name(written: str) -> str:
    """Return a field's name in the form in which names are compared."""
    return "_".join(written.replace("\ufeff", "").lower().split())
