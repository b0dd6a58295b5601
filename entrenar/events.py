"""The events that `on_event` receives, and the log that `progress=True` makes of them."""

import math
import sys
import time
from collections.abc import Callable

from engine.events import EvalEvent, Event, InfoEvent, ProgressEvent, StepEvent, WarningEvent
from entrenar.text import duration, one_line, plain, without_secrets

__all__ = ["EvalEvent", "Event", "InfoEvent", "ProgressEvent", "StepEvent", "WarningEvent"]

SECONDS_BETWEEN_LINES = 10


def _print(line: str) -> None:
    print(plain(without_secrets(line)), file=sys.stderr, flush=True)


class EventLog:
    """A listener that writes a line for each message and, every few seconds, for progress."""

    def __init__(self, write: Callable[[str], None] = _print):
        self._write, self._written_at = write, -math.inf

    def __call__(self, event: Event) -> None:
        match event:
            case InfoEvent(message):
                self._write(one_line(message))
            case WarningEvent(message):
                self._write(f"warning: {one_line(message)}")
            case ProgressEvent(seconds_left=None):
                self._written_at = -math.inf
            case ProgressEvent(_, done, total):
                if done == total or time.monotonic() - self._written_at >= SECONDS_BETWEEN_LINES:
                    self._written_at = time.monotonic()
                    self._write(describe_progress(event))


def describe_progress(event: ProgressEvent) -> str:
    """Return a line such as "step 3/20  loss 1.2000  0:00:41 left"."""
    if event.seconds_left is None:
        return "starting"
    place = f"{event.done / event.total:.0%}"
    place = f"{event.unit} {event.done}/{event.total}" if event.unit else place
    return "  ".join(filter(None, (place, event.details, f"{duration(event.seconds_left)} left")))
