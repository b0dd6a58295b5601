"""File stamps, which detect that an input file has changed while it is in use."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from engine.errors import InputError
from engine.graph.dtypes import DType, HostArray


class Stamp(NamedTuple):
    """A file's inode, size and times at one moment. Replacing it or writing to it changes them."""

    path: Path
    version: tuple[int, ...]  # empty if there is no such file

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return cls(path, ())
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    def read(self, dtype: DType, count: int, offset: int) -> HostArray:
        """Read values from the file, and raise InputError if it has changed since this stamp."""
        try:
            return np.fromfile(self.path, dtype, count, offset=offset)
        finally:
            require_unchanged([self])


def require_unchanged(stamps: Iterable[Stamp]) -> None:
    for stamp in stamps:
        if Stamp.of(stamp.path) != stamp:
            message = "it changed while it was being read; try again once nothing writes to it"
            raise InputError(message, stamp.path)
