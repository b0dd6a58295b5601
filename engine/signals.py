"""Work that a signal must not cut in two."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals that come meanwhile take effect afterwards."""
    came: list[int] = []
    with ExitStack() as restore:
        for number in STOPPING:
            if (earlier := signal.getsignal(number)) != signal.SIG_IGN:
                restore.callback(signal.signal, number, earlier)
                signal.signal(number, lambda number, frame: came.append(number))
        yield
    if came:
        signal.raise_signal(came[0])
