"""Going through a file's rows, good and bad."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from engine.data.problems import Place, Problems
from engine.data.records import (
    PLAIN_TEXT,
    TOO_DEEP,
    Fields,
    read_records,
    require_readable,
    suffix_of,
)
from engine.data.rows import Recogniser, Row
from engine.errors import InputError

T = TypeVar("T")


class Found(NamedTuple):
    place: Place
    row: Row | InputError
    fields: Fields


def recognised_rows(path: Path, encoding: str | None, recognise: Recogniser) -> Iterator[Found]:
    last, number = 0, 0
    for number, (line, fields) in enumerate(read_records(path, encoding, recognise.known_names), 1):
        place, last = Place(path, line, number if line == last else None), line
        if isinstance(fields, InputError):
            yield Found(place, fields, {})
            continue
        try:
            yield Found(place, recognise(fields), fields)
        except (InputError, RecursionError) as error:
            yield Found(place, error if isinstance(error, InputError) else InputError(TOO_DEEP), {})
    if not number:
        raise InputError("the file has no rows", path)


def read_rows(path: Path, recognise: Recogniser, convert: Callable[[Fields, Row], T]) -> list[T]:
    """`convert` of all of a file's, or else one error."""
    require_readable(path)
    if suffix_of(path) in PLAIN_TEXT:
        raise InputError("plain text has no prompts to answer; use JSON Lines or CSV", path)
    problems, results = Problems(), []
    for place, row, fields in recognised_rows(path, None, recognise):
        try:
            if isinstance(row, InputError):
                raise row
            results.append(convert(fields, row))
        except InputError as error:
            problems.add(error, place)
    problems.raise_any()
    return results
