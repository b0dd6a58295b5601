"""Being told to stop, by a signal or by the clock. Both raise KeyboardInterrupt."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

FROM_OUTSIDE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
OUT_OF_TIME = 75  # sysexits.h's "try again"
AGAIN = 0.1  # seconds, by which time the destructor is over
SOONEST = 1e-4  # seconds; a timer of 0 is off


def interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(number)


def insist(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what is raised within a destructor or a callback, so it is signalled again."""
    if isinstance(lost.exc_value, KeyboardInterrupt):
        arguments = threading.main_thread().ident, _signal_of(lost.exc_value)
        threading.Timer(AGAIN, signal.pthread_kill, arguments).start()
    else:
        sys.__unraisablehook__(lost)


def _signal_of(interruption: KeyboardInterrupt) -> int:
    return int(next(iter(interruption.args), signal.SIGINT))


def status_of(interruption: KeyboardInterrupt) -> int:
    number = _signal_of(interruption)
    return OUT_OF_TIME if number == signal.SIGALRM else 128 + number


@contextmanager
def deadline(moment: float | None) -> Iterator[Callable[[], None]]:
    """Yields the function that puts it in force. `moment` is by the monotonic clock."""
    if moment is None:
        yield lambda: None
        return

    def enforce() -> None:
        if (left := moment - time.monotonic()) < SOONEST:
            interrupt(signal.SIGALRM, None)
        signal.setitimer(signal.ITIMER_REAL, left)

    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        yield enforce
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
