"""Collection of the errors of bad rows, so that one error can report them all."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from engine.errors import InputError

T = TypeVar("T")
U = TypeVar("U")
MAX_DETAILED, MAX_RANGES = 20, 200


def attempt(convert: Callable[[T], U], row: T | InputError) -> U | InputError:
    """Convert a row, returning its error, from now or an earlier stage, instead of raising it."""
    try:
        return row if isinstance(row, InputError) else convert(row)
    except InputError as error:
        return error


class Location(NamedTuple):
    """The location of a row in a data file."""

    file: Path
    line: int
    number: int | None  # of a row that shares its line with an earlier one


class RowErrors:
    """A collector of row errors, which reports the first in full and the rest by line number."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[InputError] = []
        self._ranges: dict[str, list[list[int]]] = defaultdict(list)  # of the others' lines

    def add(self, error: InputError, place: Location) -> None:
        if error.file:  # the fault is in the tokenizer or the template, not in the row
            raise error
        (file, line, number), self.count = place, self.count + 1
        if self.count <= MAX_DETAILED:
            message = f"row {number:,}: {error.message}" if number else error.message
            self._first.append(InputError(message, file, line))
        elif (ranges := self._ranges[str(file)]) and line - ranges[-1][1] <= 1:
            ranges[-1][1] = line
        else:
            ranges.append([line, line])

    def raise_any(self) -> None:
        if not self._first:
            return
        first, *others = self._first
        lines = []
        for error in others:
            place = "line " if error.file == first.file else f"{error.file}:"
            lines.append(f"{place}{error.line}: {error.message}")
        lines += [f"and {self.count - MAX_DETAILED:,} more bad rows"] * (self.count > MAX_DETAILED)
        for file, ranges in self._ranges.items():
            listed = [f"{a}" if a == b else f"{a}-{b}" for a, b in ranges[:MAX_RANGES]]
            listed += ["..."] * (len(ranges) > MAX_RANGES)
            lines.append(f"  in {Path(file).name}, on lines {', '.join(listed)}")
        raise first.with_notes(lines)
