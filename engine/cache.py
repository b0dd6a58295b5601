"""Where compiled kernels, passed checks and tokenised data are kept between runs."""

import atexit
import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from engine.errors import InputError

FORMAT_VERSION = 1  # of the layout; an entry's name covers the code that made it


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "entrenar")
    return Path(os.environ.get("ENTRENAR_CACHE") or default).absolute()


def cache_folder(*parts: str) -> Path:
    """A writable folder in the user's cache or, where there is none, one that lasts this run."""
    root = cache_root()
    folder, marker = root.joinpath(*parts), root / "format_version"
    with suppress(OSError, ValueError):
        if (found := int(marker.read_text())) > FORMAT_VERSION:
            problem = f"a newer entrenar made this cache in format {found}"
            raise InputError(f"{problem}; delete it, or set ENTRENAR_CACHE to another", root)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if not marker.exists():
            marker.write_text(f"{FORMAT_VERSION}\n")
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="entrenar-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def cache_key(*parts: object) -> str:
    """A name for what holds only for these parts, and only for the engine's present source."""
    return hashlib.sha256(repr((_source_digest(), parts)).encode()).hexdigest()[:32]


@cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder, children, files in os.walk(Path(__file__).parent):
        children[:] = sorted(set(children) - {"__pycache__"})
        for file in sorted(files):
            digest.update(Path(folder, file).read_bytes())
    return digest.hexdigest()
