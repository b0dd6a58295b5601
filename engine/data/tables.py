"""CSV, TSV and Parquet files. A CSV cell is text, so `007` and `NA` stay as they are."""

import ast
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from engine.data.records import LONGEST_ROW, TOO_LONG, Record, lines_of, parse_json
from engine.errors import InputError

DELIMITERS = ",;\t|"
MESSAGES = re.compile(
    r"""\s*\[\s*\{(?=.*["'](role|from)["']:)(?=.*["'](content|value)["']:)""", re.S
)
TITLE_LINES = 20  # the most that may precede the header


def field_name(written: str) -> str:
    return "_".join(written.replace("\ufeff", "").lower().split())


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]


def _find_header(start: str, usual: str, known: Collection[str]) -> _Header | None:
    """The first line with a known name or, if none has any, with several cells."""
    found = [
        _Header(
            number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        )
        for number, line in enumerate(start.split("\n")[: TITLE_LINES + 1])
        for delimiter in dict.fromkeys(usual + DELIMITERS)
        if line.strip(DELIMITERS + " ") and not line.lower().startswith("sep=")
    ]

    def merit(header: _Header) -> tuple[int, ...]:
        names = {field_name(cell) for cell in header.cells} - {""}
        named = len(names.intersection(known))
        return 2 if named else len(names) > 1, -header.line, named, len(names)

    return max(found, key=merit, default=None)


def csv_records(file: TextIO, start: str, usual: str, known: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_ROW)
    if (header := _find_header(start, usual, known)) is None:
        return
    names, line = [cell.strip() for cell in header.cells], header.line + 1
    if twice := [x for x, count in Counter(map(field_name, names)).items() if x and count > 1]:
        yield line, InputError(f"the column '{twice[0]}' appears twice")
        return
    # A space after each delimiter is a style, if the header has it too.
    is_spaced = f"{header.delimiter} " in start.split("\n")[header.line]
    lines = islice(lines_of(file), line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, strict=True, skipinitialspace=is_spaced)
    width = max(i for i, name in enumerate(names) if name or not i) + 1
    while True:
        line = header.line + 2 + reader.line_num
        try:
            cells = next(reader, None)
        except (csv.Error, InputError) as error:
            is_long = isinstance(error, InputError)
            problem = f'its quotes are unbalanced ({error}); within quotes, write " as ""'
            yield line, InputError(TOO_LONG if is_long else problem)
            return
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            advice = f"a cell that holds {header.delimiter!r} or a line break needs quotes"
            yield line, InputError(f"the row has {len(cells)} cells, for {width} columns; {advice}")
        elif header.delimiter == "\t" and _may_be_rows(cells, width):
            problem = (
                "these lines are one row if quotes enclose a cell, and several if they are text"
            )
            yield line, InputError(f"{problem}; save the file as CSV or JSON Lines")
        elif [cell.strip() for cell in cells[:width]] == names[:width]:
            yield line, InputError("the header is repeated here")
        else:
            pairs = zip(names, cells, strict=False)
            yield line, {name: _value(cell) for name, cell in pairs if name}


def _may_be_rows(cells: list[str], width: int) -> bool:
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and width > 1 and all(line.count("\t") == width - 1 for line in lines)


def _value(cell: str) -> Any:
    """A list of messages is in JSON or, from pandas, in Python's notation."""
    if MESSAGES.match(cell):
        with suppress(InputError):
            return parse_json(cell)
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
        return [cell]  # which is then refused as a message
    return cell


def looks_like_rows(first_line: str, known: Collection[str]) -> bool:
    """For the start of what is named as plain text."""
    with suppress(InputError):
        if isinstance(fields := parse_json(first_line), dict):
            return any(field_name(name) in known for name in fields)
    return sum(field_name(cell) in known for cell in re.split("[\t,;]", first_line)) > 1


def parquet_records(path: Path) -> Iterator[Record]:
    """A row's number stands for its line."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise InputError("Parquet needs pyarrow: pip install 'entrenar[parquet]'", path) from None
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            # As a Python float, 0.1 in 32 bits would gain digits.
            kinds = [
                x.with_type(pyarrow.string()) if x.type == pyarrow.float32() else x
                for x in file.schema_arrow
            ]
            batches = (
                x.cast(pyarrow.schema(kinds)) for x in file.iter_batches(256, use_threads=False)
            )
            for number, row in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
                yield number, {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"not a readable Parquet file: {error}", path) from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
