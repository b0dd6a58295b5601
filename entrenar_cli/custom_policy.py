"""A checkpoint policy from the user's own Python file."""

import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np

from engine.errors import InputError, suggestion
from engine.passes.policies import Keeping, OpInfo, Policy


def load_policy(reference: str) -> Policy:
    """From file.py:function."""
    name, _, function = reference.rpartition(":")
    file = Path(name)
    if not file.is_file():
        raise InputError("there is no such file for checkpoint_policy.custom", file)
    with _users_code(file):
        names = runpy.run_path(name)
    functions = {key: value for key, value in names.items() if callable(value)}
    if function not in functions:
        hint = f"; {suggestion(function, functions)}" if functions else ""
        raise InputError(f"it defines no function '{function}'{hint}", file)

    def predicate(op: OpInfo) -> bool:
        with _users_code(file):
            keep = functions[function](op)
        if not isinstance(keep, bool | np.bool_):
            raise InputError(f"{function} must return True or False, not {keep!r}, for {op}", file)
        return bool(keep)

    return Keeping(predicate)


@contextmanager
def _users_code(file: Path) -> Iterator[None]:
    """What it prints stays off standard output, and what it raises is placed at its line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        message = f"the checkpoint policy raised {type(error).__name__}: {error}"
        raise InputError(message, file, line) from None
