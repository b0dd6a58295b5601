"""Reading of a data file's rows in any file format, with the location of each."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

from engine.data.formats.row_parser import RowParser
from engine.data.readers.csv_records import csv_records
from engine.data.readers.file_types import PLAIN_TEXT, require_readable, suffix_of
from engine.data.readers.json_records import Record, json_records
from engine.data.readers.parquet import parquet_records
from engine.data.row_errors import Location, RowErrors
from engine.data.rows import Row
from engine.data.values import Fields
from engine.errors import InputError, placed
from engine.formats.text import open_text, without_nul

T = TypeVar("T")
LocatedRecord: TypeAlias = tuple[Location, Fields | InputError]

DELIMITED = {".csv": ",", ".tsv": "\t"}


def read_records(
    path: Path, encoding: str, known: Collection[str], header: Sequence[str] = ()
) -> Iterator[LocatedRecord]:
    """Yield each row's fields. `known` are names that tell a header from a title above it.

    `header` names the columns of a table that has no header.
    """
    last, number = 0, 0
    with placed(path):
        for number, (line, fields) in enumerate(_records(path, encoding, known, header), 1):
            yield Location(path, line, number if line == last else None), fields
            last = line
    if not number:
        raise InputError("the file has no rows", path)


def _records(
    path: Path, encoding: str, known: Collection[str], header: Sequence[str]
) -> Iterator[Record]:
    if (suffix := suffix_of(path)) == ".parquet":
        yield from parquet_records(path)
        return
    with open_text(path, encoding) as file:
        start = without_nul(file.read(1 << 16), 1)
        file.seek(0)
        if suffix in DELIMITED:
            yield from csv_records(file, start, DELIMITED[suffix], known, header)
        else:
            yield from json_records(file, start, suffix)


def read_rows(
    path: Path,
    encoding: str,
    parser: RowParser,
    convert: Callable[[Fields, Row], T],
    header: Sequence[str] = (),
) -> list[T]:
    """Return `convert` of each of a file's rows, or raise one error that lists all bad rows."""
    require_readable(path)
    if suffix_of(path) in PLAIN_TEXT:
        raise InputError("plain text is one text, and not rows; use JSON Lines or CSV", path)
    errors, results = RowErrors(), []
    for place, fields in read_records(path, encoding, parser.known_names, header):
        try:
            if isinstance(fields, InputError):
                raise fields
            results.append(convert(fields, parser(fields)))
        except InputError as error:
            errors.add(error, place)
    errors.raise_any()
    return results
