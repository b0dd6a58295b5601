"""Where compiled kernels and tokenised data are kept between runs."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path


def cache_folder(*parts: str) -> Path:
    """A writable folder in the user's cache or, where there is none, one that lasts this run."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "entrenar")
    folder = Path(os.environ.get("ENTRENAR_CACHE") or default, *parts).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="entrenar-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
