"""Another tool's configuration file, whose values are read by their dotted keys."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from engine.data.sources import matching_paths
from engine.errors import InputError
from engine.formats.files import read_json
from entrenar.recipe import yaml_text

LONGEST_NAME = 255  # bytes of a file's name
_LENIENT = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
_FLAG, _WHOLE, _NUMBER, _TEXT = (TypeAdapter(x, config=_LENIENT) for x in (bool, int, float, str))


def read_mapping(file: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """Read a JSON or YAML file, with its keys' lines. As in PyYAML, a key may be repeated."""
    is_json = file.suffix.lower() == ".json"
    document, lines = (read_json(file), {}) if is_json else yaml_text.read(file, may_repeat=True)
    if not isinstance(document, dict):
        raise InputError("a configuration is a mapping of keys to values", file)
    return document, lines


def is_present(path: Path) -> bool:
    """Return whether a path exists or, as a glob, matches a file."""
    return any(map(Path.exists, matching_paths(str(path))))


class ForeignConfig:
    """A configuration, with its tool's defaults for the keys that are absent or null."""

    def __init__(self, file: Path):
        self.file, (self.document, self.lines) = file, read_mapping(file)
        self.defaults: dict[str, Any] = {}
        self.values: dict[str, Any] = {}  # of every key, at every depth
        self.children: dict[str, list[str]] = {"": []}
        self.asked: set[str] = set()
        self._files: dict[str, Path] = {}  # of the keys that were attached
        for key, value in self.document.items():
            self._add("", key, value)

    def attach(self, key: str, value: Any, file: Path) -> None:
        """Add a part of a file that the configuration refers to, which describes a data set."""
        if key not in self.values:
            self._files[key] = file
            self._add("", key, value)

    def _add(self, parent: str, key: str, value: Any) -> None:
        self.values[key], self.children[key] = value, []
        self.children[parent].append(key)
        inner = dict(enumerate(value)) if isinstance(value, list) else value
        for name, item in inner.items() if isinstance(inner, Mapping) else ():
            self._add(key, f"{key}.{name}", item)

    def is_given(self, key: str) -> bool:
        return self.values.get(key) is not None

    def is_set(self, key: str) -> bool:
        """Return whether a key differs from its default or, if it has none, is on."""
        if (default := self.defaults.get(key)) is None:
            return bool(self.values.get(key))
        return self.is_given(key) and self.values[key] not in (default, [default])

    def matters(self, key: str) -> bool:
        """Return whether a key is on, or turns off what is on by default."""
        return bool(self.values.get(key)) or self.is_set(key)

    def raw(self, key: str) -> Any:
        self.asked.add(key)
        return self.values[key] if self.is_given(key) else self.defaults.get(key)

    def flag(self, key: str) -> bool:
        return bool(self._checked(key, _FLAG, "true or false"))

    def whole(self, key: str) -> int:
        return int(self._checked(key, _WHOLE, "a whole number") or 0)

    def number(self, key: str) -> float:
        return float(self._checked(key, _NUMBER, "a number") or 0)

    def text(self, key: str) -> str:
        """Return a key's text. YAML reads `no` as false, which counts as none."""
        return "" if self.raw(key) is False else str(self._checked(key, _TEXT, "text") or "")

    def names(self, key: str) -> list[str]:
        """Return the names in a list, or in a text with commas between them."""
        if isinstance(self.raw(key), list) and self.is_given(key):
            return [self._valid(x, self.values[x], _TEXT, "text") for x in self.children[key]]
        return [name.strip() for name in self.text(key).split(",") if name.strip()]

    def sections(self, key: str) -> list[str]:
        """Return the key of each mapping in a list, or of the one mapping that is there instead."""
        value = self.raw(key)
        keys = self.children[key] if isinstance(value, list) else [key] * bool(value)
        if wrong := [x for x in keys if not isinstance(self.values.get(x), dict)]:
            raise self.error(wrong[0], "should be a section of keys")
        return keys

    def required(self, key: str) -> str:
        if not (text := self.text(key)):
            raise self.error(key, "is required")
        return text

    def find(self, path: str) -> Path:
        """Resolve a path as the tool does, from the working directory, or else from this file's."""
        if not path.isprintable() or max(map(len, path.encode().split(b"/"))) > LONGEST_NAME:
            raise InputError(f"{path[:60]!r} is not a path", self.file)
        given = os.path.expanduser(path)
        candidates = [Path.cwd() / given, self.file.absolute().parent / given]
        return next(filter(is_present, candidates), candidates[0])

    def error(self, key: str, problem: str) -> InputError:
        """Return an error at the line of a key, or of the nearest one around it."""
        files = (file for top, file in self._files.items() if f"{key}.".startswith(f"{top}."))
        place = key
        while place and place not in self.lines:
            place = place.rpartition(".")[0]
        return InputError(f"{key} {problem}", next(files, self.file), self.lines.get(place))

    def _checked(self, key: str, kind: TypeAdapter[Any], description: str) -> Any:
        value = self.raw(key)
        return None if value is None else self._valid(key, value, kind, description)

    def _valid(self, key: str, value: Any, kind: TypeAdapter[Any], description: str) -> Any:
        try:
            return kind.validate_python(value)
        except ValidationError:
            raise self.error(key, f"should be {description}") from None
