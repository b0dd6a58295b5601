"""A recipe's values as Python gives them, turned into those that a YAML file would hold."""

import os
from collections.abc import Mapping
from datetime import date
from typing import Any

from entrenar.data.in_memory import as_file
from entrenar.recipe.schema import ROLES, Source

DATA_KEYS = [f"data.{role}" for role in ROLES]
SOURCE_KEYS = {*Source.model_fields, "rows"}


def as_yaml_value(value: Any, key: str = "") -> Any:
    """Return a copy of the value of a dotted key, with files in place of any rows in memory."""
    if key in DATA_KEYS and not isinstance(value := _plain(value), int | float):
        if isinstance(value, list | tuple) and any(map(_is_source, value)):
            return [_source(x, f"{key}.{number}") for number, x in enumerate(value)]
        return None if value is None else _source(value, key)
    if isinstance(value, Mapping):
        return {name: as_yaml_value(x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [as_yaml_value(x, f"{key}.{number}") for number, x in enumerate(value)]
    return _plain(value)


def _is_source(item: Any) -> bool:
    """Whether an item of a list is a file, a table or a section of keys, and so not a row."""
    if isinstance(item, Mapping):
        return bool(item.keys() & {"path", "hub", "rows"}) and item.keys() <= SOURCE_KEYS
    return isinstance(item, str | os.PathLike) or hasattr(item, "shape")


def _source(value: Any, key: str) -> Any:
    if isinstance(value := _plain(value), str):
        return value
    section = (
        dict(value)
        if isinstance(value, Mapping) and not hasattr(value, "shape")
        else {"rows": value}
    )
    if "rows" in section and "path" not in section:
        section |= {"path": as_file(section.pop("rows"), key), "encoding": "utf-8"}
    return {name: as_yaml_value(x, f"{key}.{name}") for name, x in section.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike | date):
        return str(value) if isinstance(value, date) else os.fspath(value)
    return value.item() if getattr(value, "shape", None) == () else value  # a NumPy scalar
