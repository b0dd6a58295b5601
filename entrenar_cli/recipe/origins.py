"""Where a recipe's keys come from: its file, or the command line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import InputError
from entrenar_cli.recipe import yaml_text
from entrenar_cli.recipe.schema import FILE_KEYS, MODEL_KEYS


class Override(NamedTuple):
    key: str  # with dots
    value: Any
    flag: str

    @staticmethod
    def parse(text: str) -> Override:
        key, equals, value = text.partition("=")
        flag = f"--set {text}"
        if not key or not equals:
            raise InputError(f"{flag}: expected key.path=value")
        is_prose = key.endswith((".system", ".extract")) or " #" in value
        if is_prose and value != "null" and not value.startswith(("'", '"', "[", "{")):
            return Override(key, value, flag)
        try:
            parsed = yaml_text.parse(value, flag)[0]
        except InputError as error:
            raise InputError(f"{flag}: {error.message}") from None
        is_name = key in (*FILE_KEYS, *MODEL_KEYS, "model", "model.revision", "data.train")
        is_switch = key == "data.chat_template" and isinstance(parsed, bool)
        looks_like_number = is_name and not is_switch and isinstance(parsed, int | float)
        return Override(key, value if looks_like_number else parsed, flag)


@dataclass(frozen=True)
class Origins:
    """Where each key was set, so that an error can point there."""

    file: Path
    lines: dict[str, int]
    overrides: Sequence[Override]

    def flag(self, key: str) -> str | None:
        setters = [x.flag for x in self.overrides if f"{key}.".startswith(f"{x.key}.")]
        return setters[-1] if setters else None

    def error(self, key: str, message: str) -> InputError:
        inner = (
            x.flag for x in self.overrides if x.key.startswith(f"{key}.") and key not in self.lines
        )
        if flag := self.flag(key) or next(inner, None):
            return InputError(f"{flag}: {message}")
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return InputError(message, self.file, self.lines.get(key))

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        """Places errors that have no place of their own at `key`."""
        try:
            yield
        except InputError as error:
            raise (error if error.file else self.error(key, f"{key}: {error.message}")) from None
