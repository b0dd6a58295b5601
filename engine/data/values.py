"""The values of a data file's fields: JSON parsing, and conversion to text."""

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
    """A JSON float that keeps its source text, since an answer of 1.50 differs from one of 1.5."""

    def __init__(self, text: str):
        self.text = text


class JsonObject(dict[str, Any]):
    """An object that was stored as JSON text, and keeps that text."""

    text: str


class ErrorCell(str):
    """A CSV cell in which a spreadsheet or pandas marked a missing value, such as #N/A."""


class DecimalComma(str):
    """A CSV cell that holds a number with a decimal comma, such as 1.234,5."""

    def __float__(self) -> float:
        return float(self.replace(".", "").replace(",", "."))


def _unique_keys(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        twice = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise InputError(f"the field '{twice}' appears twice")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=Decimal, strict=False)


def parse_json(text: str) -> Any:
    try:
        return check_depth(DECODER.decode(text), text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(TOO_DEEP) from None


def check_depth(value: Any, text: str) -> Any:
    """Return the value that was parsed from `text`, unless it is nested too deeply."""
    level = [value] if text.count("[") + text.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH + 1):
        if not (level := [x for x in level if isinstance(x, dict | list)]):
            return value
        level = [item for x in level for item in (x.values() if isinstance(x, dict) else x)]
    raise InputError(TOO_DEEP)


def with_source_text(value: Any, text: str) -> Any:
    """Return a parsed value, turning an object into a JsonObject that keeps its `text`."""
    if isinstance(value, dict):
        value = JsonObject(value)
        value.text = text
    return value


def unpack_json(value: Any, name: str) -> Any:
    """Parse a list or an object that is held as JSON text, as tables and some APIs hold them."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{", '"{')):
        return value
    try:
        parsed = parse_json(value)
    except InputError as error:
        raise InputError(f"{name} is {error.message}") from None
    return unpack_json(parsed, name) if isinstance(parsed, str) else with_source_text(parsed, value)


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
            raise InputError(f"{problem}; fix the cell, or use JSON Lines if that is the text")
        case JsonObject() | Decimal():
            return value.text
        case bool():
            pass
        case str() | int() | float() | decimal.Decimal() if not is_absent(value):
            return str(value)
    raise InputError(f"{name} must be a string, not {json.dumps(value, default=str)[:40]}")


def is_absent(value: Any) -> bool:
    """Return whether a value is null, or the NaN that pandas writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Return whether a value is empty, including the text "[]" or "{}" in a CSV cell."""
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


def field_name(name: str) -> str:
    """Normalize a field's name for comparison: lower case, with underscores for spaces."""
    return "_".join(name.replace("\ufeff", "").lower().split())
