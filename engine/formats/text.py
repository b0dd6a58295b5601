"""Opening text files, which may be compressed."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TextIO, cast

from engine.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK = 1 << 20
GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
MAX_COMPRESSION_RATIO, SMALL_FILE = 500, 8 << 20  # a small file may have any ratio
ENCODING_ADVICE = (
    "name the file's encoding with data.encoding or ‹encoding›: cp1252 for Excel's CSV in Western "
    "Europe and the Americas (cp1250 in Central Europe, cp1251 for Cyrillic), or utf-16 for "
    "Excel's Unicode Text and PowerShell's >"
)


def checked_encoding(name: str) -> str:
    """Return the name of a text encoding that Python knows, or raise ValueError."""
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("should be a text encoding, such as utf-8, cp1252 or utf-16") from None
    return name


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file whose lines end in LF, CR or both, and are read as ending in LF.

    `encoding` is given for data files, whose encoding the user can choose. Others are UTF-8.
    """
    codec = codecs.lookup(encoding or "utf-8").name
    _require_plausible_size(path)
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, "utf-8-sig" if codec == "utf-8" else codec)
    except UnicodeError:
        advice = ENCODING_ADVICE if encoding else "save it as UTF-8"
        problem = f"this line is not {codec} text; {advice}"
        raise InputError(problem, path, _undecodable_line(path, codec)) from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def pieces_of(file: TextIO, size: int) -> Iterator[str]:
    """Yield a data file's text, `size` characters at a time."""
    line = 1
    while chunk := file.read(size):
        yield without_nul(chunk, line)
        line += chunk.count("\n")


def without_nul(text: str, line: int) -> str:
    """Return the text of a data file that starts on `line`, unless it holds a NUL character."""
    if (index := text.find("\0")) >= 0:
        problem = "this line holds a NUL character (U+0000); if the file is UTF-16 without a byte "
        problem += "order mark, set data.encoding or ‹encoding› to utf-16-le"
        raise InputError(problem, line=line + text.count("\n", 0, index))
    return text


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            if (start := file.peek(4)).startswith(GZIP_MAGIC):
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file))
            else:
                yield cast(IO[bytes], zstd.ZstdFile(file)) if start.startswith(ZSTD_MAGIC) else file
    except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError) as error:
        raise InputError(f"this compressed file is damaged or cut short: {error}", path) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", path) from None


def _require_plausible_size(path: Path) -> None:
    """Reject a compressed file that expands far more than real text does."""
    if not path.is_file():  # a pipe can be read only once
        return
    with _open_bytes(path) as file:
        limit = max(SMALL_FILE, MAX_COMPRESSION_RATIO * path.stat().st_size)
        if file.seek(limit) == limit and file.read(1):
            problem = f"this file unpacks to more than {MAX_COMPRESSION_RATIO} times its size"
            raise InputError(f"{problem}; if that is intended, unpack it first", path)


def _undecodable_line(path: Path, codec: str) -> int | None:
    """Return the line of the first bytes that do not decode. The error itself has no line."""
    if not path.is_file():
        return None
    with _open_bytes(path) as file, suppress(UnicodeError):
        lines = io.TextIOWrapper(file, codec, errors="entrenar.surrogate")
        return next((i for i, line in enumerate(lines, 1) if "\ud800" in line), None)
    return 1


# No decoder gives a lone surrogate, so one marks the place of an error.
codecs.register_error(
    "entrenar.surrogate", lambda error: ("\ud800", cast(UnicodeDecodeError, error).end)
)
