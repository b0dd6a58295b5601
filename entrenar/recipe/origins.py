"""Where a recipe's keys come from: its file, or an override."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import InputError


class Override(NamedTuple):
    """A value that replaces one of the recipe's."""

    key: str  # with dots
    value: Any
    origin: str  # how the caller gave it, for error messages


@dataclass(frozen=True)
class Origins:
    """Where each key was set, so that an error can point there."""

    file: Path | None  # None: the recipe is a dict
    lines: dict[str, int]
    overrides: Sequence[Override]

    @property
    def folder(self) -> Path:
        """The folder that the recipe's relative paths start from."""
        return self.file.parent if self.file else Path()

    def override_of(self, key: str) -> str | None:
        """Return the origin of the override that set a key, if one did."""
        setters = [x.origin for x in self.overrides if f"{key}.".startswith(f"{x.key}.")]
        return setters[-1] if setters else None

    def error(self, key: str, message: str) -> InputError:
        inner = (x.origin for x in self.overrides if x.key.startswith(f"{key}."))
        if origin := self.override_of(key) or (key not in self.lines and next(inner, None)):
            return InputError(f"{origin}: {message}")
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return InputError(message, self.file, self.lines.get(key))

    @contextmanager
    def blaming(self, key: str) -> Iterator[None]:
        """Report a block's errors at `key`, unless they have a place of their own."""
        try:
            yield
        except InputError as error:
            raise (error if error.file else self.error(key, f"{key}: {error.message}")) from None
