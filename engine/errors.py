"""The failures that a user can act on. Any other exception is a bug."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self


class EntrenarError(Exception):
    """A failure with a message for the user and, where known, the place that caused it.

    The message is shown as one line, whatever it quotes. Further lines are the exception's notes.
    It names an argument in backticks, as in "pass `overwrite`", which a front end may respell.
    """

    def __init__(self, message: str, file: Path | str | None = None, line: int | None = None):
        super().__init__(message)
        self.message = message
        self.file = None if file is None else str(file)
        self.line = line

    def with_notes(self, lines: Iterable[str]) -> Self:
        for line in lines:
            self.add_note(line)
        return self

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line) if part is not None)
        return f"{place}: {self.message}" if place else self.message


class InputError(EntrenarError):
    """A wrong call, recipe, model or data file."""


class NewerFormatError(InputError):
    """A file that a later release wrote, which must not be taken for a damaged one."""


class RunError(EntrenarError):
    """Work that started from good input and could not finish."""


class SelfCheckError(RunError):
    """A device, or one of its kernels, whose results are wrong."""


@contextmanager
def placed(file: Path | str) -> Iterator[None]:
    """Attribute to `file` any InputError from the block that names no file of its own."""
    try:
        yield
    except InputError as error:
        error.file = error.file or str(file)
        raise


def described(error: Exception) -> str:
    """Return an exception's type and message, on one line."""
    return " ".join([f"{type(error).__name__}:", *str(error).split()])


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown word, which names the nearest known one or else all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean '{nearest[0]}'?"
    return f"expected one of: {', '.join(choices)}"
