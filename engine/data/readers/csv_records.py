"""The reader of CSV and TSV files. A cell is text, so `007` and `NA` stay as they are."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from engine.data import values
from engine.data.formats.literals import parse_messages
from engine.data.readers.json_records import Record, lines_of
from engine.data.values import DecimalComma, ErrorCell, field_name
from engine.errors import InputError

DELIMITERS = ",;\t|"
TITLE_LINES = 20  # the most that may precede the header
ERROR_CELLS = {
    *("#NAME?", "#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"),
    *("#ERROR!", "nan", "NaN", "<NA>"),
}
DECIMAL_COMMA = re.compile(r"(^|;)[ \"]*[-+]?[\d.]+,\d+([eE][-+]?\d+)?[ \"]*(;|$)", re.M)
CONTINENTAL_NUMBER = re.compile(r"\s*[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([eE][-+]?\d+)?\s*")
TOTAL = re.compile(
    r"\W*(grand |sub-? ?)?(totals?|sum|average|mean|count"
    r"|summe|gesamt\w*|somme|suma|totale|totaal)\W*",
    re.I,
)
NUMBER = re.compile(r"\W*\d[\d\W]*")
QUOTED_QUOTE = re.compile(r'""|"([^"]*"")+[^"]*"')


class _Header(NamedTuple):
    line: int  # from 0; or -1, if it is not in the file
    delimiter: str
    cells: list[str]


def _find_header(start: str, default: str, known: Collection[str]) -> _Header | None:
    """Find the first line with a known column name or, failing that, with several cells."""
    found = [
        _Header(number, x, next(csv.reader([line], delimiter=x, skipinitialspace=True)))
        for number, line in enumerate(start.split("\n")[: TITLE_LINES + 1])
        for x in dict.fromkeys(default + DELIMITERS)
        if line.strip(DELIMITERS + " ") and not line.lower().startswith("sep=")
    ]

    def score(header: _Header) -> tuple[int, ...]:
        names = {field_name(cell) for cell in header.cells} - {""}
        named = len(names.intersection(known))
        return 2 if named else len(names) > 1, -header.line, named, len(names)

    return max(found, key=score, default=None)


def _given_header(
    start: str, default: str, known: Collection[str], names: Sequence[str]
) -> _Header:
    """Return a header of these names, unless the first line has known names of its own."""
    first = start.lstrip("\n").partition("\n")[0]
    splits = {x: next(csv.reader([first], delimiter=x), []) for x in default + DELIMITERS}
    known = {*known, *map(field_name, names)}
    for delimiter, cells in splits.items():
        if sum(field_name(cell) in known for cell in cells) >= min(len(names), 2):
            return _Header(start.index(first), delimiter, cells)
    fitting = (delimiter for delimiter, cells in splits.items() if len(cells) == len(names))
    return _Header(-1, next(fitting, default), list(names))


def csv_records(
    file: TextIO, start: str, default: str, known: Collection[str], given: Sequence[str]
) -> Iterator[Record]:
    """Yield the rows of a table that begins with `start`, trying the `default` delimiter first.

    Any `given` names are those of its columns, if it has no header.
    """
    csv.field_size_limit(values.LONGEST_ROW)
    header = _given_header(start, default, known, given) if given else None
    if (header := header or _find_header(start, default, known)) is None:
        return
    names, line = [cell.strip() for cell in header.cells], header.line + 1
    if twice := [x for x, count in Counter(map(field_name, names)).items() if x and count > 1]:
        yield line, InputError(f"the column '{twice[0]}' appears twice")
        return
    width = max(i for i, name in enumerate(names) if name or not i) + 1
    has_commas = header.delimiter == ";" and any(map(DECIMAL_COMMA.search, lines_of(file)))
    file.seek(0)
    header_line = "" if header.line < 0 else start.split("\n")[header.line]
    for line, cells in _without_totals(_cells(file, header, header_line)):
        if isinstance(cells, InputError):
            yield line, cells
        elif len(cells) < width or "".join(cells[width:]).strip():
            advice = f"a cell that holds {header.delimiter!r} or a line break needs quotes"
            yield line, InputError(f"the row has {len(cells)} cells, for {width} columns; {advice}")
        elif [cell.strip() for cell in cells[:width]] == names[:width]:
            yield line, InputError("the header is repeated here")
        else:
            pairs = zip(names, cells, strict=False)
            yield line, {name: _value(cell, has_commas) for name, cell in pairs if name}


_Cells = tuple[int, list[str] | InputError]  # of a row, with its line


def _cells(file: TextIO, header: _Header, header_line: str) -> Iterator[_Cells]:
    """Yield the cells of each non-blank row below the header, whose text is `header_line`."""
    is_quoted = header.delimiter != "\t" or '"' in header_line
    if not is_quoted:
        lines = islice(lines_of(file), max(header.line, 0), None)
        is_quoted = _shows_quoting(lines, len(header.cells))
        file.seek(0)
    reader = csv.reader(
        islice(lines_of(file), header.line + 1, None),
        delimiter=header.delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=f"{header.delimiter} " in header_line,  # a style, if the header has it too
    )
    line = header.line + 2
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = header.line + 2 + reader.line_num
    except csv.Error as error:
        yield line, InputError(f'its quotes are unbalanced ({error}); within quotes, write " as ""')


def _shows_quoting(lines: Iterable[str], width: int) -> bool:
    """Return whether a TSV file uses CSV's quoting, rather than having quotes as text.

    It does if a quoted cell doubles a quote, or goes on past a tab or the end of a line; or if, as
    from Excel, the cells with a comma are the ones that are quoted.
    """
    is_open, kinds = False, Counter[tuple[bool, bool]]()  # of cells: is quoted, has a comma
    for line in lines:
        cells = line.removesuffix("\n").split("\t")
        quoted = [cell for cell in cells if cell.startswith('"')] if '"' in line else []
        was_open, is_open = is_open, any(cell.count('"') % 2 for cell in quoted)
        is_misshapen = len(cells) != width or width == 1
        if any(map(QUOTED_QUOTE.fullmatch, quoted)) or ((was_open or is_open) and is_misshapen):
            return True
        kinds.update((cell.startswith('"'), "," in cell) for cell in cells)
    return kinds[True, True] > 1 and not kinds[True, False] and not kinds[False, True]


def _without_totals(rows: Iterable[_Cells]) -> Iterator[_Cells]:
    """Turn a spreadsheet's totals into errors: a word for them and numbers, below the last row.

    Higher up, such a row may be data, as in a table of words and their scores.
    """
    totals: list[_Cells] = []
    problem = InputError("this seems to be a row of totals; delete it, or move it up if it is data")
    for line, cells in rows:
        name, *others = [""] if isinstance(cells, InputError) else filter(str.strip, cells)
        is_total = len(name) < 20 and TOTAL.fullmatch(name)
        if is_total and others and all(map(NUMBER.fullmatch, others)):
            is_subtotal = name.strip().lower().startswith("sub")
            totals.append((line, problem if is_subtotal else cells))
        else:
            yield from totals
            totals.clear()
            yield line, cells
    yield from ((line, problem) for line, _ in totals)


def _value(cell: str, has_decimal_commas: bool) -> Any:
    if cell in ERROR_CELLS:
        return ErrorCell(cell)
    if has_decimal_commas and CONTINENTAL_NUMBER.fullmatch(cell):
        return DecimalComma(cell)
    return parse_messages(cell)


def looks_like_rows(first_line: str, known: Collection[str]) -> bool:
    """Return whether a plain text file's first line looks like JSON Lines or a CSV header."""
    with suppress(InputError):
        if isinstance(fields := values.parse_json(first_line), dict):
            return any(field_name(name) in known for name in fields)
    return sum(field_name(cell) in known for cell in re.split("[\t,;]", first_line)) > 1
