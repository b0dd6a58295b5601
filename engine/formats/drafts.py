"""Hidden folders in which outputs are written, and removing those that killed processes left."""

import fcntl
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".draft-lock"
# Within the draft of a folder that exists: its old files, while they leave and once all have left.
LEAVING, LEFT = ".leaving", ".left"
NAME = re.compile(r"\..+?(?:\.(?P<host>[0-9]+))?\.(?P<pid>[0-9]+)\.partial")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_draft(path: Path) -> bool:
    return bool(NAME.fullmatch(path.name))


def draft_name(name: str) -> str:
    """This process's draft of `name`. On a shared disk, processes of two hosts may share an id."""
    return f".{name}.{_host()}.{os.getpid()}.partial"


@contextmanager
def draft_folder(folder: Path) -> Iterator[None]:
    """Make an empty folder, which is locked during the block and removed after it."""
    remove(folder)
    folder.mkdir()
    try:
        with (folder / f"{LOCK}.new").open("wb") as lock:
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, folder / LOCK)  # so that it is never seen unlocked
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    """Remove the drafts in `folder` whose processes have died, as far as that is permitted."""
    for draft in filter(is_draft, folder.glob(".*")):
        with suppress(OSError, OverflowError):
            if _is_abandoned(draft):
                _settle_exchange(draft)
                remove(draft)


def _settle_exchange(draft: Path) -> None:
    """Give a folder all of its old files or all of the new, if it was killed between the two."""
    folder = draft.resolve().parent
    source = draft / (folder.name if (draft / LEFT).exists() else LEAVING)
    for file in list(source.glob("*")):
        if not (folder / file.name).exists():
            file.rename(folder / file.name)


def _is_abandoned(draft: Path) -> bool:
    """Whether its lock is free or, if it has none, its process ran on this host and is gone."""
    try:
        if (draft / LOCK).exists():
            with (draft / LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if (owner := NAME.fullmatch(draft.name)) and owner["host"] == _host():
            os.kill(int(owner["pid"]), 0)  # which sends nothing
    except ProcessLookupError:
        return True
    except BlockingIOError:
        pass
    return False


def _host() -> str:
    return str(zlib.crc32(os.uname().nodename.encode()))
