"""The table of a tool's keys, which is a TOML file beside this one."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any, Self

VERDICTS = ("ignored", "changed", "unsupported")


@dataclass
class Table:
    """What is known of each key of a tool. A nested key has dots, and lists of keys have globs.

    The file's last three sections map a reason to the keys that it holds for:

    - `ignored`: whatever their value, they cannot change the result.
    - `changed`: if they are set, the recipe does something close.
    - `unsupported`: if they are set, no recipe learns the same.
    """

    conditional: list[str] = field(default_factory=list)  # a rule reads them where they matter
    defaults: dict[str, Any] = field(default_factory=dict)
    task_defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)  # to the recipe's key of that meaning
    listed: list[tuple[str, str, str]] = field(default_factory=list)  # glob, verdict and reason

    @classmethod
    def read(cls, *names: str) -> Self:
        """Read the files of these names, each of which extends the ones before it."""
        table = cls()
        for name in names:
            sections = tomllib.loads((files(__package__) / f"{name}.toml").read_text("utf-8"))
            table.conditional += sections.get("conditional", "").split()
            table.defaults |= sections["defaults"]
            table.task_defaults |= sections.get("task_defaults", {})
            table.renamed |= sections["renamed"]
            for verdict in VERDICTS:
                for reason, globs in sections[verdict].items():
                    table.listed += [(glob, verdict, reason) for glob in globs.split()]
        return table

    def verdict(self, key: str) -> tuple[str, str]:
        """Return a key's verdict and its reason, which are empty if it has none.

        The longest glob decides, as it is the most particular.
        """
        matches = [entry for entry in self.listed if fnmatchcase(key, entry[0])]
        return max(matches, key=lambda entry: len(entry[0]), default=("", "", ""))[1:]

    def known_keys(self) -> Iterator[str]:
        yield from (*self.conditional, *self.defaults, *self.renamed)
        yield from (glob for glob, _, _ in self.listed if "*" not in glob)
