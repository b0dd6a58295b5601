"""The reader of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO, TypeAlias

from engine.data import values
from engine.data.formats.dialects import is_message
from engine.data.values import DECODER, LONGEST_ROW, TOO_DEEP, TOO_LONG, Fields
from engine.errors import InputError
from engine.formats.text import CHUNK, pieces_of, without_nul

Record: TypeAlias = tuple[int, Fields | InputError]  # a line number, and its row or error

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


def json_records(file: TextIO, start: str, suffix: str) -> Iterator[Record]:
    """Return the rows of a JSON or JSON Lines file, whose layout is detected from `start`."""
    first, _, rest = start.lstrip().partition("\n")
    first = first.rstrip()
    # One array of messages could as well be a table with a message in each row.
    if _opens_messages(first) and (suffix != ".json" or (first.endswith("]") and rest.strip())):
        return _json_lines(file)
    if first.startswith("[") or (first.endswith(("{", "[")) and len(first) < len(start) - 1):
        return _json_values(file)
    if not first or first.startswith("{"):
        return _json_lines(file)
    problem = InputError("expected JSON objects; a table's name must end in .csv or .tsv")
    return iter([(start[: start.index(first)].count("\n") + 1, problem)])


def _opens_messages(line: str) -> bool:
    with suppress(ValueError, RecursionError, InputError):
        return line.startswith("[") and is_message(DECODER.raw_decode(line[1:].lstrip())[0])
    return False


def lines_of(file: TextIO) -> Iterator[str]:
    """Yield a data file's lines. One that is too long is refused before it is read to its end."""
    number = 0
    while line := file.readline(LONGEST_ROW + 1):
        number += 1
        if len(line) > LONGEST_ROW:
            raise InputError(TOO_LONG, line=number)
        yield without_nul(line, number) if "\0" in line else line


def _as_row(value: Any) -> Fields | InputError:
    if isinstance(value, list) and value and is_message(value[0]):
        return {"messages": value}
    return value if isinstance(value, dict) else InputError("a row must be a JSON object")


def _json_lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file), 1):
        # Files that were joined keep their byte-order marks.
        if text := line.lstrip("\ufeff").rstrip():
            try:
                yield number, _as_row(values.parse_json(text))
            except InputError as error:
                yield number, error


def _json_values(file: TextIO) -> Iterator[Record]:
    """Yield the items of an array, or objects that span lines, without loading the whole file."""
    pieces = pieces_of(file, LONGEST_ROW + CHUNK)
    text, at, line, is_open, at_end = "", 0, 1, False, False
    while at < len(text) or not at_end:
        if len(text) - at <= LONGEST_ROW and not at_end:
            more = next(pieces, "")
            text, at, at_end = text[at:] + more, 0, not more
        gap = _BETWEEN_ROWS.match(text, at)
        assert gap is not None
        if gap[0] or text[at : at + 1] in ("]" if is_open else "[", ""):
            is_open ^= not gap[0] and at < len(text)
            line, at = line + gap[0].count("\n"), max(gap.end(), at + 1)
            continue
        try:
            value, end = DECODER.raw_decode(text, at)
            values.check_depth(value, text[at:end])
        except json.JSONDecodeError as error:
            if not at_end and (error.pos - at >= LONGEST_ROW or "Unterminated" in error.msg):
                yield line, InputError(TOO_LONG)
            else:
                problem = InputError(f"not valid JSON: {error.msg}")
                yield line + text.count("\n", at, error.pos), problem
            return
        except (RecursionError, ValueError, InputError) as error:
            yield line, error if isinstance(error, InputError) else InputError(TOO_DEEP)
            return
        yield line, InputError(TOO_LONG) if end - at > LONGEST_ROW else _as_row(value)
        line, at = line + text.count("\n", at, end), end
    if is_open:
        yield line, InputError("the array is never closed; the file may be cut short")
