"""What the functions of `import entrenar` return."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from entrenar.text import as_json


class Result(dict[str, Any]):
    """A dict of the fields that a command prints with --json.

    `text` is what it prints without. `failure` says why work that raised no error fell short, as
    when a gate failed.
    """

    def __init__(self, fields: Mapping[str, Any], text: str = "", failure: str | None = None):
        super().__init__(as_json(fields))
        self.text, self.failure = text, failure

    @property
    def passed(self) -> bool:
        return self.failure is None


@dataclass(frozen=True)
class RunResult:
    """A run that has ended: its folder, the content of its summary.json, and its warnings."""

    path: Path
    summary: Result
    warnings: Sequence[str] = field(default=(), repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def passed(self) -> bool:
        """Whether it completed within training.max_time, and passed all its gates."""
        return self.summary.passed


class RunInterrupt(KeyboardInterrupt):
    """An interrupt that has stopped a run. The summary's `failure` says what was saved."""

    summary: Result


def exhaust(stream: Generator[str, None, Result], write: Callable[[str], object] = len) -> Result:
    """Pass each piece of a stream to `write`, and return the stream's result."""
    while True:
        try:
            write(next(stream))
        except StopIteration as end:
            return cast(Result, end.value)
