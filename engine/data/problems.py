"""Gathering every bad row, so that one error can report them all."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from engine.errors import InputError

IN_FULL, RANGES_LISTED = 20, 200


class Place(NamedTuple):
    file: Path
    line: int
    number: int | None  # of a row that shares its line with an earlier one


class Problems:
    def __init__(self) -> None:
        self.count = 0
        self._first: list[InputError] = []
        self._ranges: dict[str, list[list[int]]] = defaultdict(list)  # of the others' lines

    def add(self, error: InputError, place: Place) -> None:
        if error.file:  # the tokenizer's or the template's, and no row's
            raise error
        (file, line, number), self.count = place, self.count + 1
        if self.count <= IN_FULL:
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
        lines += [f"and {self.count - IN_FULL:,} more bad rows"] * (self.count > IN_FULL)
        for file, ranges in self._ranges.items():
            listed = [f"{a}" if a == b else f"{a}-{b}" for a, b in ranges[:RANGES_LISTED]]
            listed += ["..."] * (len(ranges) > RANGES_LISTED)
            lines.append(f"  in {Path(file).name}, on lines {', '.join(listed)}")
        raise first.with_notes(lines)
