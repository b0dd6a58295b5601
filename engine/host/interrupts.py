"""Stopping a thread's work at a point where its state is consistent.

Nothing here installs a signal handler. A front end that has its own passes the signals to
`Interrupts.deliver`, and sets `Interrupts.wake`.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class TimeLimitInterrupt(KeyboardInterrupt):
    """The interrupt that `time_limit` raises."""


class MidUpdateInterrupt(KeyboardInterrupt):
    """An interrupt that cut a weight update short, so that the weights must not be saved.

    Only Python's default handler of Ctrl-C causes it, since that cannot be deferred.
    """


class Interrupts:
    """The exception that is waiting to be raised in one thread, and whether it is deferred."""

    def __init__(self) -> None:
        self.pending: BaseException | None = None
        self.depth = 0  # of nested `uninterrupted` blocks
        self.wake: Callable[[], None] = lambda: None  # makes the thread call `poll` at once

    def deliver(self, error: BaseException) -> None:
        """Raise an exception in this thread now or, within `uninterrupted`, when that ends."""
        self.pending = error
        self.poll()

    def request(self, error: BaseException) -> None:
        """From another thread, have an exception raised at this thread's next `poll`."""
        self.pending = self.pending or error
        self.wake()

    def poll(self) -> None:
        """Raise the pending exception, unless it is deferred."""
        if not self.depth and (error := self.pending):
            self.pending = None
            raise error


_local = threading.local()


def current() -> Interrupts:
    """Return the calling thread's interrupts."""
    interrupts: Interrupts = vars(_local).setdefault("interrupts", Interrupts())
    return interrupts


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer interrupts until the block ends."""
    interrupts = current()
    interrupts.depth += 1
    try:
        yield
    finally:
        interrupts.depth -= 1
    if interrupts.pending and not interrupts.depth:
        interrupts.wake()


@contextmanager
def time_limit(deadline: float) -> Iterator[None]:
    """Interrupt the block once the monotonic clock reaches `deadline`."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeLimitInterrupt
    interrupts = current()
    timer = threading.Timer(seconds, interrupts.request, [TimeLimitInterrupt()])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if isinstance(interrupts.pending, TimeLimitInterrupt):
            interrupts.pending = None
