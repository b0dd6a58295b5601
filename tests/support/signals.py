"""For processes that the tests send signals to."""

import signal


def hear_signals():
    """A shell's background job ignores the one, and nohup the other."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
