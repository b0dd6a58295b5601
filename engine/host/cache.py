"""The cache folder, which keeps compiled kernels, passed self-checks, tokens and baselines."""

import atexit
import hashlib
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from engine.errors import InputError

FORMAT_VERSION = 1  # of the layout; an entry's name covers the code that made it
KINDS = ("cpu", "cuda", "data", "digests", "scores", "self-check")
DAY = 24 * 3600
KEPT_SECONDS = 30 * DAY  # after an entry's last use
MOST_BYTES = 20 << 30  # beyond it, the least recently used are kept only for a day

_ENTRY = re.compile(r"\.?(choices-)?[0-9a-f]{20,}(\..*)?")  # a digest, or a draft of one


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "entrenar")
    return Path(os.environ.get("ENTRENAR_CACHE") or default).absolute()


def cache_folder(*parts: str) -> Path:
    """Return a writable folder in the cache, making it if it is missing or has been deleted.

    Where the cache is read-only, it is a temporary folder with links to what the cache has.
    """
    root = cache_root()
    folder, marker = root.joinpath(*parts), root / "format_version"
    with suppress(OSError, ValueError):
        if (found := int(marker.read_text())) > FORMAT_VERSION:
            problem = f"a newer entrenar made this cache in format {found}"
            raise InputError(f"{problem}; delete it, or set ENTRENAR_CACHE to another", root)
    _expire(root)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if not marker.exists():
            marker.write_text(f"{FORMAT_VERSION}\n")
    except OSError as error:
        with suppress(OSError):
            return _stand_in(folder, with_links=bool(parts))
        raise OSError(error.errno, error.strerror, str(root)) from None
    with suppress(OSError):
        os.utime(folder)
    return folder


def cache_bytes() -> int:
    """Return the total size of the cache's entries."""
    total = 0
    for entry in _entries(cache_root()):
        with suppress(FileNotFoundError):
            total += sum(x.stat().st_size for x in (entry, *entry.rglob("*")) if x.is_file())
    return total


def clear_cache() -> None:
    for entry in _entries(cache_root()):
        with suppress(FileNotFoundError):
            _remove(entry)


def _entries(root: Path) -> list[Path]:
    """Return the files and folders that we made. `ENTRENAR_CACHE` may hold others too."""
    return [x for kind in KINDS for x in root.glob(f"{kind}/*") if _ENTRY.fullmatch(x.name)]


def _remove(entry: Path) -> None:
    (shutil.rmtree if entry.is_dir() and not entry.is_symlink() else os.unlink)(entry)


@cache
def _expire(root: Path) -> None:
    """Once in a process, remove the entries that are unused for too long or exceed the size."""
    with suppress(OSError):
        total, found = 0, [(entry.stat(), entry) for entry in _entries(root)]
        for status, entry in sorted(found, key=lambda pair: -pair[0].st_mtime):
            total, unused = total + status.st_size, time.time() - status.st_mtime
            if unused > (KEPT_SECONDS if total <= MOST_BYTES else DAY):
                _remove(entry)


@cache
def _stand_in(folder: Path, with_links: bool) -> Path:
    """Return a temporary folder that stands in for one that cannot be written."""
    own = Path(tempfile.mkdtemp(prefix="entrenar-"))
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    with suppress(OSError):
        for entry in folder.iterdir() if with_links else ():
            (own / entry.name).symlink_to(entry)
    return own


def cache_key(*parts: object) -> str:
    """Return a digest of these parts and of the engine's source code."""
    return hashlib.sha256(repr((_source_digest(), parts)).encode()).hexdigest()[:32]


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder, children, files in os.walk(Path(__file__).parents[1]):
        children[:] = sorted(set(children) - {"__pycache__"})
        for file in sorted(files):
            digest.update(Path(folder, file).read_bytes())
    return digest.hexdigest()
