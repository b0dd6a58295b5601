"""A validating reader for the keys of a config.json."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from engine.errors import InputError


@dataclass(frozen=True)
class HFConfig:
    """The keys of a config.json, with validating getters. A null value counts as absent."""

    values: Mapping[str, Any]
    path: Path

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with defaults for missing keys. A null stays: it turns an option off."""
        return replace(self, values=defaults | dict(self.values))

    def with_values(self, **values: Any) -> Self:
        return replace(self, values={**self.values, **values})

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def get_int(self, key: str, default: int | None = None, limit: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self.error(f"{key} must be a positive integer, not {json.dumps(value)}")
        if value > limit:
            raise self.error(f"{key} can be at most {limit:,}, not {value:,}")
        return value

    def get_count(self, key: str, default: int = 0) -> int:
        """Return an integer that may be zero."""
        return self.get_int(key, default) if self.get(key, default) else 0

    def get_float(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {json.dumps(value)}")
        return float(value)

    def get_probability(self, key: str, default: float = 0.0) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 <= value < 1:
            raise self.error(f"{key} must be from 0 to below 1, not {json.dumps(value)}")
        return float(value)

    def get_bool(self, key: str) -> bool:
        if (value := self.get(key, False)) not in (False, True):
            raise self.error(f"{key} must be true or false, not {json.dumps(value)}")
        return bool(value)

    def get_list(self, key: str, length: int) -> list[Self]:
        """Return a list's items, each as a config that holds the item under the list's key."""
        items = self.get(key)
        if not isinstance(items, list) or len(items) != length:
            raise self.error(f"{key} must be a list of {length} items")
        return [replace(self, values={key: item}) for item in items]

    def get_choice(self, key: str, choices: Mapping[Any, Any]) -> Any:
        if (value := self.get(key)) not in list(choices):
            raise self.error(f"the option {key}: {json.dumps(value)} is not supported")
        return choices[value]

    def section(self, key: str) -> Self:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(f"{key} must be an object, not {json.dumps(value)}")
        return replace(self, values=value)

    def require(self, **supported: Any) -> None:
        """Refuse an option set to anything but the one value that is implemented."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.error(f"the option {key}: {json.dumps(self.get(key))} is not supported")

    def error(self, message: str) -> InputError:
        return InputError(message, self.path)
