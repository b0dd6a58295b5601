"""From whatever ended a command to a message and an exit status."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import typer

from entrenar_cli.stopping import status_of
from entrenar_cli.terminal import Terminal, one_line


class Ending(NamedTuple):
    message: str
    file: str | None = None
    line: int | None = None
    status: int = 1
    result: Mapping[str, object] = MappingProxyType({})
    is_bug: bool = False


def reported(command: Callable[[], int], terminal: Terminal) -> int:
    """Its status. A bug is raised as well."""
    try:
        return command()
    except BrokenPipeError:
        # Or Python complains as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Exception, KeyboardInterrupt) as error:
        ending = explained(error)
        terminal.fail(ending.message, ending.file, ending.line, **ending.result)
        if ending.is_bug:
            raise
        return ending.status


def explained(error: BaseException) -> Ending:
    """The ending for an exception. Its message is one line, and each of its notes another."""
    notes = getattr(error, "__notes__", [])
    match error:
        case typer.TyperException():
            return Ending(_lines(f"{error.format_message()} (see --help)"), status=2)
        case KeyboardInterrupt():
            return Ending("interrupted", status=status_of(error))
        case OSError():
            return Ending(
                _lines(error.strerror or str(error)), error.filename and str(error.filename)
            )
        case MemoryError():
            cause = f"out of memory ({error})" if str(error) else "out of memory"
            return Ending(_lines(". ".join([cause, *notes[:1]]), *notes[1:]))
    from engine.errors import EntrenarError, RankError  # --help does without the engine

    if isinstance(error, EntrenarError):
        is_laid_out = isinstance(error, RankError)  # by this function, on the rank that failed
        message = error.message if is_laid_out else _lines(error.message, *notes)
        return Ending(message, error.file, error.line, error.status, error.result)
    return Ending(f"a bug: {error!r}", is_bug=True)


def _lines(*lines: str) -> str:
    return "\n  ".join(map(one_line, lines))
