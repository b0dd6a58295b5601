"""What all calls have in common: their listeners, their errors and checks of their arguments."""

import gc
import logging
import math
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeAlias, TypeVar

from engine.errors import EntrenarError, InputError, RunError, suggestion
from engine.events import Event, Listener, WarningEvent, listening
from entrenar.events import EventLog
from entrenar.user_code import unloading_user_modules

StrPath: TypeAlias = str | os.PathLike[str]
P = ParamSpec("P")
T = TypeVar("T")

_logger = logging.getLogger("entrenar")
_logger.addHandler(logging.NullHandler())  # or Python would print its warnings


@contextmanager
def api_call(on_event: Listener | None, progress: bool) -> Iterator[list[str]]:
    """Send a block's events to the caller, and raise its system errors as `RunError`.

    It yields the list to which warnings are added.
    """
    warnings: list[str] = []

    def record(event: Event) -> None:
        if isinstance(event, WarningEvent):
            warnings.append(event.message)
            _logger.warning("%s", event.message)

    with ExitStack() as stack, unloading_user_modules():
        for listener in (record, EventLog() if progress else None, on_event):
            if listener is not None:
                stack.enter_context(listening(listener))
        stack.enter_context(run_errors())
        yield warnings


def releases_memory(function: Callable[P, T]) -> Callable[P, T]:
    """Free a call's model as it ends: graphs are cyclic, and the collector sees no sizes."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (EntrenarError, KeyboardInterrupt) as error:
            cause: BaseException | None = error
            while cause:  # a notebook keeps the last traceback, whose frames hold the model
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise
        finally:
            gc.collect()

    return call


@contextmanager
def run_errors() -> Iterator[None]:
    """Raise a block's `OSError` or `MemoryError` as a `RunError`."""
    try:
        yield
    except BrokenPipeError:  # of a listener's output, and so no failure of the work
        raise
    except (OSError, MemoryError) as error:
        raise as_run_error(error) from error


def as_run_error(error: OSError | MemoryError) -> RunError:
    """Return the `RunError` for a failure of the disk or the memory."""
    if isinstance(error, OSError):
        return RunError(error.strerror or str(error), error.filename)
    notes = getattr(error, "__notes__", [])
    cause = f"out of memory ({error})" if str(error) else "out of memory"
    return RunError(". ".join([cause, *notes[:1]])).with_notes(notes[1:])


def refuse_given(reason: str, **arguments: object) -> None:
    """Refuse any of these arguments that was given, since it has no effect for that reason."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise InputError(f"‹{name}› has no effect {reason}")


def require_choice(name: str, value: str, choices: Iterable[str]) -> str:
    """Return an argument in lower case, if it is one of the choices."""
    if (choice := str(value).lower()) not in list(choices):
        raise InputError(f"‹{name}› cannot be '{value}'; {suggestion(choice, map(str, choices))}")
    return choice


def require_integers(least: int, **arguments: int | None) -> None:
    """Refuse any of these arguments that is given, and is no whole number of at least `least`."""
    for name, value in arguments.items():
        if value is not None and not (hasattr(value, "__index__") and value >= least):
            raise InputError(f"‹{name}› must be a whole number of at least {least}, not {value!r}")


def require_number(name: str, value: float | None, most: float = math.inf) -> None:
    """Refuse an argument that is given, and is no number from 0 to `most`."""
    if value is not None and not (hasattr(value, "__float__") and 0 <= value <= most):
        bounds = f"from 0 to {most:g}" if most < math.inf else "of at least 0"
        raise InputError(f"‹{name}› must be a number {bounds}, not {value!r}")
