"""The reader of Parquet files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.data.readers.json_records import Record
from engine.data.values import parse_json, with_source_text
from engine.errors import InputError


def parquet_records(path: Path) -> Iterator[Record]:
    """Yield the rows of a Parquet file. A row's number stands for its line."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise InputError("Parquet needs pyarrow: pip install 'entrenar[parquet]'", path) from None
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            # As a Python float, 0.1 in 32 bits would gain digits.
            schema = pyarrow.schema(
                x.with_type(pyarrow.string()) if x.type == pyarrow.float32() else x
                for x in file.schema_arrow
            )
            types = {column.name: _json_schema(column.type) for column in schema}
            batches = (x.cast(schema) for x in file.iter_batches(256, use_threads=False))
            for number, row in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
                try:
                    yield number, {name: _decoded(x, types[name]) for name, x in row.items()}
                except InputError as error:
                    yield number, error
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"not a readable Parquet file: {error}", path) from None


def _json_schema(kind: Any) -> Any:
    """Return the nesting of an Arrow type, with True wherever its values are JSON text."""
    from pyarrow import types

    if types.is_struct(kind):
        return {field.name: _json_schema(field.type) for field in kind}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return [_json_schema(kind.value_type)]
    return getattr(kind, "extension_name", None) == "arrow.json"


def _decoded(value: Any, kind: Any) -> Any:
    """Return a value as it was before it was stored in a column.

    Parquet gives each object the keys of all the others, as nulls. Where values differ in type,
    `datasets` stores them as JSON text.
    """
    if not kind or value is None:
        return value
    if kind is True:
        return with_source_text(parse_json(value), value)
    if isinstance(kind, list):
        return [_decoded(item, kind[0]) for item in value]
    return {key: _decoded(item, kind[key]) for key, item in value.items() if item is not None}
