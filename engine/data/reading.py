"""Going through a file's rows, good and bad."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from engine.data.problems import Place, Problems
from engine.data.recognising import Recogniser
from engine.data.records import (
    PLAIN_TEXT,
    TOO_DEEP,
    Fields,
    Record,
    json_records,
    require_readable,
    suffix_of,
)
from engine.data.rows import Row
from engine.data.tables import csv_records, parquet_records
from engine.errors import InputError
from engine.formats.text import open_text

T = TypeVar("T")

DELIMITED = {".csv": ",", ".tsv": "\t"}


class Found(NamedTuple):
    place: Place
    row: Row | InputError
    fields: Fields


def read_records(path: Path, encoding: str | None, known: Collection[str]) -> Iterator[Record]:
    """`known` are the names by which a table's header is told from a title above it."""
    if (suffix := suffix_of(path)) == ".parquet":
        yield from parquet_records(path)
        return
    with open_text(path, encoding) as file:
        start = file.read(1 << 16)
        file.seek(0)
        if suffix in DELIMITED:
            yield from csv_records(file, start, DELIMITED[suffix], known)
        else:
            yield from json_records(file, start)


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
