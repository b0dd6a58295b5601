"""Text files as people save them."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO, cast

from engine.errors import InputError

CHUNK = 1 << 20
WINDOWS = "cp1252"
MARKS = {
    **{codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"},
    **{codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"},
}
# In Western text, accents are few and apart. This is UTF-8, or some other script's code page.
NOT_WINDOWS = re.compile(
    rb"[\xc2\xc3][\x80-\x90\x95\x98-\xbf]|\xe2\x80[\x80-\xbf]|[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]"
)


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            is_zipped = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_zipped else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"this gzip file is damaged or cut short: {error}", path) from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", path) from None


def _chunks(path: Path) -> Iterator[bytes]:
    with _open_bytes(path) as file:
        yield from iter(lambda: file.read(CHUNK), b"")


def encoding_of(path: Path) -> str:
    """Unicode or, where that cannot be and it plausibly is, Windows-1252."""
    start = next(_chunks(path), b"")
    marked = next((name for mark, name in MARKS.items() if start.startswith(mark)), None)
    if not marked and b"\0" in start[:1024]:
        message = "this is not text, or is UTF-16 without a byte-order mark; save it as UTF-8"
        raise InputError(message, path, 1)
    decoder, line = codecs.getincrementaldecoder(marked or "utf-8")(), 1
    try:
        for chunk in _chunks(path):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        if not marked and not any(map(NOT_WINDOWS.search, _chunks(path))):
            return WINDOWS
        message = f"the byte {error.object[error.start]:#04x} is not text here; save it as UTF-8"
        raise InputError(message, path, line + error.object.count(b"\n", 0, error.start)) from None
    return marked or "utf-8-sig"


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Perhaps compressed. A line ends in LF, CR or both, and is read as ending in LF."""
    encoding = encoding or encoding_of(path)
    with _open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding)


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
