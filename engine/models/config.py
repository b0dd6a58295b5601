"""What the decoder needs to know of a model, and a checked reader for config.json."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import InputError


@dataclass(frozen=True)
class DecoderConfig:
    family: str
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_eps: float
    tied: bool
    rope_theta: float
    rope_frequencies: tuple[float, ...]
    nf4_group: int | None = None  # blocks to a group of scales, if linear layers are held in NF4
    saved_in_nf4: bool = False


@dataclass(frozen=True)
class ConfigFile:
    """Keys of a config.json. One that is null counts as absent."""

    values: Mapping[str, Any]
    path: Path

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self.error(f"{key} must be a positive whole number, not {json.dumps(value)}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {json.dumps(value)}")
        return float(value)

    def section(self, key: str) -> ConfigFile:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(f"{key} must be an object, not {json.dumps(value)}")
        return ConfigFile(value, self.path)

    def require(self, **supported: Any) -> None:
        """Refuse an option set to anything but the one value that the decoder implements."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.error(f"the option {key}: {json.dumps(self.get(key))} is not supported")

    def error(self, message: str) -> InputError:
        return InputError(message, self.path)
