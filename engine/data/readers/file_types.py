"""The kinds of data file, as their suffixes tell them apart."""

import re
from pathlib import Path

from engine.errors import InputError

PLAIN_TEXT = (".txt", ".md", ".raw")
UNSUPPORTED = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save this spreadsheet as CSV"),
    **dict.fromkeys((".zip", ".bz2", ".xz", ".tar"), "unpack it; only gzip and zstd are read"),
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".arrow"), "save it as JSON Lines or Parquet"),
}


def suffix_of(path: Path) -> str:
    """Return the suffix that gives a file's format, ignoring any compression suffix."""
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


def require_readable(path: Path) -> None:
    if advice := UNSUPPORTED.get(suffix_of(path)):
        raise InputError(f"this kind of file is not read; {advice}", path)
