"""Work that a signal must not cut in two."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

SUMMONS = signal.SIGURG  # a rank's to itself, when there is news from another
STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM, SUMMONS)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals that come meanwhile take effect afterwards."""
    came: list[int] = []
    with ExitStack() as restore:
        for stopping in STOPPING:
            if (earlier := signal.getsignal(stopping)) != signal.SIG_IGN:
                restore.callback(signal.signal, stopping, earlier)
                signal.signal(stopping, lambda number, frame: came.append(number))
        yield
    for number in dict.fromkeys(came):
        signal.raise_signal(number)
