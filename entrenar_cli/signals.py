"""The command's signal handlers, which turn a request to stop into a KeyboardInterrupt."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
WAKE_SIGNAL = signal.SIGURG  # to the main thread, when an interrupt is pending
RETRY_SECONDS = 0.1  # by which time a destructor is over


@contextmanager
def handling_signals() -> Iterator[None]:
    """Raise the signals as interrupts, but defer those that come within `uninterrupted` work."""
    from engine.host.interrupts import current  # --help does without the engine

    def on_stop(number: int, frame: object) -> None:
        interrupts.deliver(KeyboardInterrupt(number))

    def on_wake(number: int, frame: object) -> None:
        if sys.exception() is None:  # or the command is already on its way out
            interrupts.poll()

    interrupts = current()
    with ExitStack() as restore:
        restore.callback(vars(interrupts).update, pending=None, wake=interrupts.wake)
        interrupts.wake = partial(signal.pthread_kill, threading.get_ident(), WAKE_SIGNAL)
        restore.callback(signal.signal, WAKE_SIGNAL, signal.signal(WAKE_SIGNAL, on_wake))
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                restore.callback(signal.signal, number, signal.signal(number, on_stop))
        yield


def raise_interrupt(number: int, frame: object) -> None:
    """Handle a signal that comes before or after a command's work."""
    raise KeyboardInterrupt(number)


def reraise_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Raise an interrupt again that Python dropped, since it came within a destructor."""
    if isinstance(interrupt := lost.exc_value, KeyboardInterrupt):
        from engine.host.interrupts import current

        threading.Timer(RETRY_SECONDS, current().request, [interrupt]).start()
    else:
        sys.__unraisablehook__(lost)
