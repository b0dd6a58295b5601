"""Gathering every bad row, so that one error can report them all."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from engine.data.records import PLAIN_TEXT, REFUSED, Fields, read_records, suffix_of
from engine.data.rows import Recogniser, Row
from engine.errors import InputError

T = TypeVar("T")

IN_FULL, RANGES_LISTED = 20, 200


class Problems:
    def __init__(self) -> None:
        self.count = 0
        self._first: list[InputError] = []
        self._ranges: dict[str, list[list[int]]] = defaultdict(list)  # of the others' lines

    def add(self, error: InputError, file: Path, line: int) -> None:
        self.count += 1
        if self.count <= IN_FULL:
            self._first.append(InputError(error.message, file, line))
        elif (ranges := self._ranges[str(file)]) and line - ranges[-1][1] <= 1:
            ranges[-1][1] = line
        else:
            ranges.append([line, line])

    def raise_any(self) -> None:
        if not self._first:
            return
        first, *others = self._first
        lines = [first.message]
        for error in others:
            place = "line " if error.file == first.file else f"{error.file}:"
            lines.append(f"{place}{error.line}: {error.message}")
        lines += [f"and {self.count - IN_FULL:,} more bad rows"] * (self.count > IN_FULL)
        for file, ranges in self._ranges.items():
            listed = [f"{a}" if a == b else f"{a}-{b}" for a, b in ranges[:RANGES_LISTED]]
            listed += ["..."] * (len(ranges) > RANGES_LISTED)
            lines.append(f"  in {Path(file).name}, on lines {', '.join(listed)}")
        raise InputError("\n  ".join(lines), first.file, first.line)


def converted_rows(
    path: Path,
    encoding: str | None,
    recognise: Recogniser,
    convert: Callable[[Fields, Row], T],
    problems: Problems,
) -> Iterator[tuple[int, T | None]]:
    """`convert` of every row, with its line; or None, for one that is added to `problems`."""
    line, count = 0, 0
    for count, (start, fields) in enumerate(read_records(path, encoding, recognise.known_names), 1):
        shares_line, line = start == line, start
        try:
            if isinstance(fields, InputError):
                raise fields
            yield line, convert(fields, recognise(fields))
        except RecursionError:
            problems.add(InputError("the row is nested too deeply"), path, line)
            yield line, None
        except InputError as error:
            if error.file:  # the tokenizer's or the template's, and no row's
                raise
            problems.add(InputError(f"row {count:,}: " * shares_line + error.message), path, line)
            yield line, None
    if not count:
        raise InputError("the file has no rows", path)


def require_readable(path: Path) -> None:
    if advice := REFUSED.get(suffix_of(path)):
        raise InputError(f"this kind of file is not read; {advice}", path)


def read_rows(path: Path, recognise: Recogniser, convert: Callable[[Fields, Row], T]) -> list[T]:
    """All of a file's, or else one error."""
    require_readable(path)
    if suffix_of(path) in PLAIN_TEXT:
        raise InputError("plain text has no prompts to answer; use JSON Lines or CSV", path)
    problems = Problems()
    rows = [row for _, row in converted_rows(path, None, recognise, convert, problems)]
    problems.raise_any()
    return [row for row in rows if row is not None]
