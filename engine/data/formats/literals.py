"""Parsers for lists and messages stored as text: in JSON, or as Python or NumPy prints them."""

import ast
import re
from contextlib import suppress
from typing import Any

from engine.data.formats.dialects import is_message
from engine.data.values import parse_json
from engine.errors import InputError

MESSAGES = re.compile(
    r"""\s*(\[\s*)?\{(?=.*["'](role|from)["']:)(?=.*["'](content|value|parts)["']:)""", re.S
)
# A string, which is skipped; or the space that NumPy leaves between two items.
STRING_OR_GAP = re.compile(
    r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<=[\w.}'"])\s+(?=[-\w{'"])"""
)


def parse_literal(text: str) -> Any:
    """Parse a text as JSON or as a Python or NumPy literal. Return None if it is neither."""
    with suppress(InputError):
        return parse_json(text)
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(STRING_OR_GAP.sub(lambda x: x[1] or ", ", text.strip()))
    return None


def parse_messages(value: Any) -> Any:
    """Parse a text that holds a message or a list of them. Return any other value unchanged."""
    if not isinstance(value, str) or not (found := MESSAGES.match(value)):
        return value
    parsed = parse_literal(value)
    if found[1]:
        return [value] if parsed is None else parsed  # which is then refused as a message
    return parsed if is_message(parsed, with_known_role=True) else value
