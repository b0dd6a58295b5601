"""Hidden staging folders for atomic writes, and the cleanup of those left by killed processes."""

import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.host import filesystem

LOCK = ".draft-lock"
# The subfolder for a replaced folder's old files: while they are moved out, and once all are.
LEAVING, LEFT = ".leaving", ".left"
STAGING_NAME = re.compile(r"\..+?(?:\.(?P<host>[0-9]+))?\.(?P<pid>[0-9]+)\.partial")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_staged(path: Path) -> bool:
    return bool(STAGING_NAME.fullmatch(path.name))


def staging_name(name: str) -> str:
    """Name this thread's staging folder for `name`. Hosts that share a disk may share a PID."""
    return f".{name}.t{threading.get_native_id()}.{_host_id()}.{os.getpid()}.partial"


@contextmanager
def staging_folder(folder: Path) -> Iterator[None]:
    """Create an empty staging folder, which is locked during the block and removed after it."""
    remove(folder)
    folder.mkdir()
    try:
        with (folder / f"{LOCK}.new").open("wb") as lock:
            with suppress(OSError):  # not every file system has locks
                filesystem.lock(lock)
                os.rename(lock.name, folder / LOCK)  # so that it is never seen unlocked
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    """Remove the staging folders of dead processes from `folder`, where permissions allow."""
    for staging in filter(is_staged, folder.glob(".*")):
        with suppress(OSError, OverflowError):
            if _is_abandoned(staging):
                _recover_swap(staging)
                remove(staging)


def _recover_swap(staging: Path) -> None:
    """Finish or undo an interrupted swap, so that a folder's files are all new or all old."""
    folder = staging.resolve().parent
    source = staging / (folder.name if (staging / LEFT).exists() else LEAVING)
    for file in list(source.glob("*")):
        if not (folder / file.name).exists():
            file.rename(folder / file.name)


def _is_abandoned(staging: Path) -> bool:
    """Return whether a staging folder's lock is free or, with no lock, its local owner is dead."""
    try:
        if (staging / LOCK).exists():
            with (staging / LOCK).open("r+b") as lock:
                filesystem.lock(lock, wait=False)
            return True
        if (owner := STAGING_NAME.fullmatch(staging.name)) and owner["host"] == _host_id():
            os.kill(int(owner["pid"]), 0)  # signal 0 only checks that the process exists
    except ProcessLookupError:
        return True
    except BlockingIOError:
        pass
    return False


def _host_id() -> str:
    return str(zlib.crc32(os.uname().nodename.encode()))
