"""How a command ends: the message and the exit status for each exception."""

import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import typer

from entrenar.results import RunInterrupt
from entrenar_cli.terminal import BAD_INPUT, FAILED, Terminal

if TYPE_CHECKING:
    from engine.errors import EntrenarError


def reporting_errors(command: Callable[[], int], terminal: Terminal) -> int:
    """Run a command, print what ended it, and return its status. A bug is raised as well."""
    try:
        return command()
    except BrokenPipeError:
        # Or Python complains as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt as interrupt:
        summary = interrupt.summary if isinstance(interrupt, RunInterrupt) else None
        terminal.fail(str(summary.failure) if summary else "interrupted", result=summary)
        return 128 + int(next(iter(interrupt.args), signal.SIGINT))  # a handler gives its number
    except Exception as exception:
        status = report_error((error := as_user_error(exception)) or as_bug(exception), terminal)
        if not error:
            raise
        return status


def report_error(error: "EntrenarError", terminal: Terminal) -> int:
    """Print an error, and return its exit status."""
    from engine.errors import InputError

    terminal.fail(error.message, error.file, error.line, getattr(error, "__notes__", ()))
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def as_user_error(exception: Exception) -> "EntrenarError | None":
    """Return an exception as an error that a user can act on, or None if it is a bug."""
    from engine.errors import EntrenarError, InputError  # --help does without the engine
    from entrenar.api.call import as_run_error

    if isinstance(exception, typer.TyperException):
        return InputError(f"{exception.format_message()} (see --help)")
    if isinstance(exception, OSError | MemoryError):
        return as_run_error(exception)
    return exception if isinstance(exception, EntrenarError) else None


def as_bug(exception: Exception) -> "EntrenarError":
    """Return the error that reports an unexpected exception."""
    from engine.errors import RunError

    return RunError(f"a bug: {exception!r}")
