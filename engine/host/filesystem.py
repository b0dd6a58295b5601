"""Locks, syncs and comparisons of paths, on any file system."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def lock(file: BinaryIO, wait: bool = True) -> None:
    """Lock a file until it is closed. Without `wait`, raise BlockingIOError if it is locked."""
    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def sync(path: Path) -> None:
    """Flush a file or folder to disk, so that a power cut cannot leave a name without content."""
    with suppress(*[OSError] * path.is_dir()):  # not every file system syncs folders
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
                with suppress(OSError):  # as on a network's file system
                    fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)


def is_within(path: Path, holder: Path) -> bool:
    """Return whether a path is `holder` or is in it, also where names ignore case, as on macOS."""
    path, holder = path.resolve(), holder.resolve()
    if path.is_relative_to(holder):
        return True
    return holder.exists() and any(x.exists() and x.samefile(holder) for x in (path, *path.parents))
