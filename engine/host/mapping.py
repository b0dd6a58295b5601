"""A memory-mapped file that holds no descriptor open, which Python's mmap needs before 3.13."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

from engine.host import libc


class MappedFile:
    """A read-only mapping of a file, which stays readable after the file is deleted."""

    def __init__(self, path: Path):
        with path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            self._address = libc.mmap(
                None, self.size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0
            )
        if self._address == -1 and self.size:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        weakref.finalize(self, libc.munmap, self._address, self.size)

    def read(self, start: int, stop: int) -> bytes:
        """Return a copy of the bytes `[start:stop]`, and leave none of their pages resident."""
        start, stop, _ = slice(start, stop).indices(self.size)
        content = ctypes.string_at(self._address + start, stop - start) if start < stop else b""
        libc.madvise(self._address, self.size, mmap.MADV_DONTNEED)
        return content
