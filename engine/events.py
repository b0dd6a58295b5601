"""The events by which work reports on itself, and the listeners that receive them.

Listeners belong to the current thread or task, so no function needs one as an argument.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from engine.graph.tape import set_mode
from engine.host import interrupts


@dataclass(frozen=True)
class InfoEvent:
    """A line of the log."""

    message: str


@dataclass(frozen=True)
class WarningEvent:
    """A likely mistake that does not stop the work."""

    message: str


@dataclass(frozen=True)
class ProgressEvent:
    """How much of a long piece of work is done."""

    unit: str | None  # such as "step" or "row"; None if only the share that is done has a meaning
    done: int
    total: int
    seconds_left: float | None = None  # None as the work starts
    details: str = ""


@dataclass(frozen=True)
class StepEvent:
    """A completed optimizer step, with the fields of its line in metrics.jsonl."""

    step: int
    loss: float
    grad_norm: float | None  # None: it overflowed, and the step was skipped
    lr: float
    tokens: int
    trained_tokens: int
    computed_tokens: int  # fewer than `tokens`, where prefixes are shared
    seconds: float  # since the previous step ended
    loss_scale: float | None
    scores: dict[str, float]  # the task's own metrics


@dataclass(frozen=True)
class EvalEvent:
    """The metrics of the validation data after a step."""

    step: int
    scores: dict[str, float]


Event: TypeAlias = InfoEvent | WarningEvent | ProgressEvent | StepEvent | EvalEvent
Listener: TypeAlias = Callable[[Event], object]

_listeners: ContextVar[Sequence[Listener]] = ContextVar("listeners", default=())


def listening(listener: Listener) -> AbstractContextManager[object]:
    """Add a listener for the length of a block. It receives each warning only once."""
    seen: set[WarningEvent] = set()

    def without_repeats(event: Event) -> None:
        if isinstance(event, WarningEvent):
            if event in seen:
                return
            seen.add(event)
        listener(event)

    return set_mode(_listeners, [*_listeners.get(), without_repeats])


def only_warnings() -> AbstractContextManager[object]:
    """Drop all events but warnings for the length of a block."""
    listeners = _listeners.get()

    def forward(event: Event) -> None:
        if isinstance(event, WarningEvent):
            _send(event, listeners)

    return set_mode(_listeners, [forward])


def silenced() -> AbstractContextManager[object]:
    """Drop all events for the length of a block."""
    return set_mode(_listeners, ())


def emit(event: Event) -> None:
    """Pass an event to the listeners."""
    _send(event, _listeners.get())


def info(*lines: str) -> None:
    """Emit an `InfoEvent` for each line."""
    for line in lines:
        emit(InfoEvent(line))


def warn(*messages: str) -> None:
    """Emit a `WarningEvent` for each message."""
    for message in messages:
        emit(WarningEvent(message))


@contextmanager
def progress(unit: str | None, total: int, initial: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count, details="")`, which emits a `ProgressEvent` from any thread.

    It also raises a pending interrupt, since work is consistent between its units.
    """
    listeners, started, done = _listeners.get(), time.perf_counter(), initial

    def advance(count: int, details: str = "") -> None:
        nonlocal done
        done += count
        left = (time.perf_counter() - started) / max(done - initial, 1) * (total - done)
        _send(ProgressEvent(unit, done, total, left, details), listeners)
        interrupts.current().poll()

    emit(ProgressEvent(unit, done, total))
    yield advance


def _send(event: Event, listeners: Sequence[Listener]) -> None:
    with silenced():  # a listener may call entrenar, and must not hear its own call
        for listener in listeners:
            listener(event)
