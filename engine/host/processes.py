"""Starting child processes, and the pipes between processes."""

import ctypes
import fcntl
import os
import stat
import sys
import termios
from array import array
from contextlib import suppress

PR_SET_PDEATHSIG = 1


def signal_on_parent_exit(number: int) -> None:
    """Have this process get a signal when its parent ends. Only Linux can do that."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def unread_bytes(descriptor: int) -> int:
    """Return how much of what was written to a pipe is not yet read, and 0 for any other file."""
    count = array("i", [0])
    with suppress(OSError):
        if stat.S_ISFIFO((status := os.fstat(descriptor)).st_mode):
            if sys.platform == "darwin":  # whose FIONREAD counts only at the reading end
                return status.st_size
            fcntl.ioctl(descriptor, termios.FIONREAD, count)
    return count[0]
