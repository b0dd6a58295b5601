"""What all calls have in common: their listeners, their errors and their cleanup."""

import gc
import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeAlias, TypeVar

from engine.errors import EntrenarError, RunError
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
