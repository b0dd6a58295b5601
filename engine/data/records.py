"""A data file's rows as fields, and reading them from JSON."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from engine.errors import InputError
from engine.formats.text import CHUNK

Fields: TypeAlias = dict[str, Any]
Record: TypeAlias = tuple[int, Fields | InputError]  # with its line

LONGEST_ROW = 4 << 20  # characters: about a million tokens
TOO_LONG = f"the row has more than {LONGEST_ROW:,} characters"
TOO_DEEP = "the row is nested too deeply, or holds too long a number"
PLAIN_TEXT = (".txt", ".md", ".raw")
REFUSED = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save this spreadsheet as CSV"),
    **dict.fromkeys((".zip", ".zst", ".bz2", ".xz", ".tar"), "unpack it; only gzip is read"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".arrow"), "save it as JSON Lines or Parquet"),
}


class Decimal(float):
    """Remembers how it was written, as an answer of 1.50 is not one of 1.5."""

    def __init__(self, text: str):
        self.text = text


def _without_repeats(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        twice = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise InputError(f"the field '{twice}' appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Decimal, strict=False)
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def require_readable(path: Path) -> None:
    if advice := REFUSED.get(suffix_of(path)):
        raise InputError(f"this kind of file is not read; {advice}", path)


def json_records(file: TextIO, start: str) -> Iterator[Record]:
    """`start` is how the file begins."""
    first = start.lstrip().partition("\n")[0].rstrip()
    if first.startswith("[") or (first.endswith(("{", "[")) and len(first) < len(start) - 1):
        return _json_values(file)
    if not first or first.startswith("{"):
        return _json_lines(file)
    problem = InputError("expected JSON objects; a table's name must end in .csv or .tsv")
    return iter([(start[: start.index(first)].count("\n") + 1, problem)])


def lines_of(file: TextIO) -> Iterator[str]:
    """Stops at one that is too long, without reading on to its end."""
    while line := file.readline(LONGEST_ROW + 1):
        if len(line) > LONGEST_ROW:
            raise InputError(TOO_LONG)
        yield line


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(TOO_DEEP) from None


def _as_row(value: Any) -> Fields | InputError:
    return value if isinstance(value, dict) else InputError("a row must be a JSON object")


def _json_lines(file: TextIO) -> Iterator[Record]:
    number = 0
    try:
        for number, line in enumerate(lines_of(file), 1):
            # Files that were joined keep their byte-order marks.
            if text := line.lstrip("\ufeff").rstrip():
                try:
                    yield number, _as_row(parse_json(text))
                except InputError as error:
                    yield number, error
    except InputError as error:
        yield number + 1, error


def _json_values(file: TextIO) -> Iterator[Record]:
    """The items of an array, or objects that span lines. Only a little is in memory at once."""
    text, at, line, is_open, at_end = "", 0, 1, False, False
    while at < len(text) or not at_end:
        if len(text) - at <= LONGEST_ROW and not at_end:
            more = file.read(LONGEST_ROW + CHUNK)
            text, at, at_end = text[at:] + more, 0, not more
        gap = _BETWEEN_ROWS.match(text, at)
        assert gap is not None
        if gap[0] or text[at : at + 1] in ("]" if is_open else "[", ""):
            is_open ^= not gap[0] and at < len(text)
            line, at = line + gap[0].count("\n"), max(gap.end(), at + 1)
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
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
