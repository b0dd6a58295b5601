"""Writing rows in the format that a file's name asks for, with their values as they were read."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.data.values import Decimal, Fields
from engine.errors import InputError
from engine.formats.files import atomic_write

DELIMITERS = {".csv": ",", ".tsv": "\t"}
COMPRESSED = (".gz", ".zst", ".zip", ".bz2", ".xz")
NOT_WRITTEN = (".parquet", ".arrow", ".xlsx", ".xls", ".ods", ".pkl", *COMPRESSED)

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")  # also their full-width forms
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # that JSON leaves bare


def check_suffix(path: Path) -> None:
    if path.suffix.lower() in NOT_WRITTEN:
        raise InputError("this kind of file is not written; use .jsonl, .json, .csv or .tsv", path)


def write_rows(path: Path, rows: Sequence[Fields]) -> None:
    """Write a table, a JSON array or JSON Lines. Half a surrogate pair comes out as its escape."""
    with (
        atomic_write(path) as staged,
        staged.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        if delimiter := DELIMITERS.get(path.suffix.lower()):
            names = list(dict.fromkeys(name for row in rows for name in row))
            table = csv.writer(file, delimiter=delimiter)
            table.writerow(map(_cell, names))
            table.writerows([_cell(row.get(name)) for name in names] for row in rows)
        elif path.suffix.lower() == ".json":
            file.write("[\n" + ",\n".join(map(_json, rows)) + "\n]\n")
        else:
            file.writelines(f"{_json(row)}\n" for row in rows)


def _json(value: Any) -> str:
    """Return a value as JSON on one line, in which a number keeps its spelling."""
    match value:
        case Decimal():
            return value.text
        case dict():
            return "{" + ", ".join(f"{_json(str(k))}: {_json(x)}" for k, x in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str).translate(_LINE_BREAKS)


def _cell(value: Any) -> str:
    """Return a value as a table's cell, with an apostrophe if it would be taken for a formula."""
    if value is None:
        return ""
    text = _json(value) if isinstance(value, dict | list | float | int) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
