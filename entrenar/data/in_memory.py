"""Rows in memory: a list of dicts, a DataFrame or a `datasets.Dataset`.

They are written to the cache as JSON Lines, and then read as any file is. So they give that
file's result, and a bad row's line is its number, from 1.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias
from uuid import UUID

from engine.errors import InputError
from engine.formats.files import atomic_write
from engine.host.cache import cache_folder

Data: TypeAlias = str | os.PathLike[str] | Iterable[Any]  # a file, or rows
ROWS_FOLDER = "rows"  # where a run keeps its copy of them
DIGEST = re.compile(r"[0-9a-f]{32}")


def as_file(data: Data, name: str) -> Path:
    """Return the path of a data file, or of a file called after `name` that holds these rows."""
    if isinstance(data, str | os.PathLike):
        return Path(data).expanduser()
    rows = enumerate(_rows(data, name), start=1)
    if not (content := "".join(f"{as_json_line(row, name, n)}\n" for n, row in rows).encode()):
        raise InputError("there are no rows", name)
    path = cache_folder("data", hashlib.sha256(content).hexdigest()[:32]) / f"{name}.jsonl"
    with atomic_write(path) as staged:
        staged.write_bytes(content)
    return path


def rows_digest(path: Path) -> str | None:
    """Return the digest of a file that `as_file` wrote, or of a run's copy of one, or else None."""
    digest, holder = path.parent.name, path.parent.parent
    is_in_run = holder.name == ROWS_FOLDER and holder.with_name("recipe.yaml").exists()
    is_ours = DIGEST.fullmatch(digest) and (is_in_run or holder == cache_folder("data").resolve())
    return digest if is_ours else None


def as_json_line(row: Any, name: str, number: int | None = None) -> str:
    """Return a row as ASCII JSON. An error names it by `name` and its number."""
    try:
        return json.dumps(row, default=_json_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"this row cannot be read as JSON: {error}", name, number) from None


def _rows(table: Any, name: str) -> Any:
    if hasattr(table, "notna") and hasattr(
        table, "columns"
    ):  # pandas, whose missing values are NaN, NA or NaT
        if len(repeated := table.columns[table.columns.duplicated()]):
            raise InputError(f"there are two columns called '{repeated[0]}'", name)
        return table.astype(object).where(table.notna(), None).to_dict("records")
    for method in ("to_dicts", "to_pylist"):  # of Polars and of Arrow
        if hasattr(table, method):
            return getattr(table, method)()
    if isinstance(table, Mapping | bytes) or not hasattr(table, "__iter__"):
        expected = "a file, a list of dicts, a DataFrame or one split of a datasets.Dataset"
        raise InputError(f"expected {expected}, not {type(table).__name__}", name)
    return table


def _json_value(value: Any) -> Any:
    match value:
        case Mapping():
            return dict(value)
        case date() | time():
            return value.isoformat()
        case Decimal() | timedelta() | UUID():
            return str(value)
    if hasattr(value, "tolist"):  # of NumPy or PyTorch
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
