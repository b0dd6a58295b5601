"""A value in a YAML file that knows its place, so that what is wrong with it can be pointed at."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import InputError, suggestion
from entrenar.recipe import yaml_text


@dataclass(frozen=True)
class Entry:
    value: Any  # None if it is absent
    key: str  # with dots
    file: Path
    lines: dict[str, int]

    @staticmethod
    def read(file: Path) -> Entry:
        document, lines = yaml_text.read(file)
        return Entry(document, "", file, lines)

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str | int) -> Entry:
        value = self.value[name] if isinstance(name, int) else (self.value or {}).get(name)
        return Entry(value, f"{self.key}.{name}".lstrip("."), self.file, self.lines)

    def error(self, message: str) -> InputError:
        """Return an error at this entry's line or, if it is absent, at its nearest parent's."""
        key = self.key
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return InputError(message, self.file, self.lines.get(key))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def expected(self, description: str) -> InputError:
        found = f"not {json.dumps(self.value, default=str)[:60]}" if self else "and is missing"
        return self.error(f"{self.key or 'the file'} should be {description}, {found}")

    def section(self, keys: Collection[str]) -> Entry:
        if not isinstance(self.value, dict):
            raise self.expected("a mapping")
        for name in self.value:
            if name not in keys and self[name]:
                hint = suggestion(name, keys)
                raise self[name].error(f"the key '{self[name].key}' is not supported; {hint}")
        return self

    def items(self) -> list[Entry]:
        if not isinstance(self.value, list) or not self.value:
            raise self.expected("a list")
        return [self[index] for index in range(len(self.value))]

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value or "\0" in self.value:
            raise self.expected("text")
        return self.value

    def choice(self, options: Collection[str]) -> str:
        if self.text() not in options:
            hint = suggestion(self.value, options)
            raise self.error(f"{self.key}: '{self.value}' is not supported; {hint}")
        return self.text()
