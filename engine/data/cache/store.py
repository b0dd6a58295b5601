"""Token stores: memory-mapped cache files of tokenized rows.

A file holds each row's tokens and metadata, then the index, statistics as JSON, and a footer.
"""

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np

from engine.data.examples import SIZES, Example
from engine.data.splitting import NO_PROMPT_KEYS, PromptKeys
from engine.errors import RunError
from engine.formats.files import atomic_write
from engine.graph.dtypes import HostArray
from engine.host.mapping import MappedFile

FORMAT_VERSION = 5
LOSS_BIT, START_BIT, TYPE_BIT = (np.uint32(1 << bit) for bit in (31, 30, 29))  # in a stored token
ROW = np.dtype(
    [
        *[("start", "<i8"), ("digest", "<u8"), ("line", "<i8")],
        *SIZES.descr,
        *[("trained", "<i4"), ("bytes", "<i4"), ("file", "<i4"), ("store", "<i4")],
        *[("label", "<i4"), ("number", "<i4"), ("prompt_keys", "<u4", 5)],
    ]
)
PACKED_ROW = struct.Struct("<qQq10i5I")
FOOTER = struct.Struct("<QQII")  # index offset, row count, version, checksum of index and stats


class Entry(NamedTuple):
    """An example to be stored, with the fields of its index record other than its sizes."""

    example: Example
    file: int = 0  # the file's index in the source
    line: int = 0
    label: int = 0  # the label's index in the statistics
    number: int = 0  # of the row in its source, from 1
    prompt_keys: PromptKeys = NO_PROMPT_KEYS


def _serialized(example: Example) -> bytes:
    tokens: HostArray = example.ids.astype("<u4") | example.loss_mask * LOSS_BIT
    for start in example.starts:
        tokens[start] |= START_BIT
    if example.type_start:
        tokens[example.type_start] |= TYPE_BIT
    metadata = "" if example.metadata is None else json.dumps(example.metadata, default=str)
    return tokens.tobytes() + metadata.encode()


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def digest_of(example: Example) -> np.uint64:
    """Return an example's digest, equal to the one in a store's index."""
    return np.uint64(_digest(_serialized(example)))


def write_store(path: Path, entries: Iterable[Entry], stats: Callable[[], Any]) -> None:
    """Write a token store. `stats` is called after the last entry has been read."""
    index, start = bytearray(), 0
    with atomic_write(path) as staged, staged.open("wb") as file:
        for example, file_index, line, label, number, keys in entries:
            data = _serialized(example)
            counts = *example.sizes, example.trained_count, len(data)
            place = file_index, 0, label, number
            index += PACKED_ROW.pack(start, _digest(data), line, *counts, *place, *keys)
            start += file.write(data)
        count = len(index) // ROW.itemsize
        index += json.dumps(stats()).encode()
        file.write(index)
        file.write(FOOTER.pack(start, count, FORMAT_VERSION, zlib.crc32(index)))


class Store:
    """One source's tokenized rows, read from a memory-mapped file."""

    def __init__(self, path: Path, files: Sequence[str]):
        """Open a store, raising ValueError or OSError if it is damaged or missing."""
        self.path, self.files = path, files
        self._map = MappedFile(path)
        footer = self._map.read(-FOOTER.size, self._map.size).ljust(FOOTER.size)
        start, count, version, checksum = FOOTER.unpack(footer)
        index = self._map.read(start, -FOOTER.size)
        if (version, checksum) != (FORMAT_VERSION, zlib.crc32(index)):
            raise ValueError(path)
        self.rows = np.frombuffer(index, ROW, count)
        self.notes: dict[str, Any] = json.loads(index[count * ROW.itemsize :])
        with suppress(OSError):
            os.utime(path)

    def example(self, row: Any) -> Example:
        data = self._map.read(row["start"], row["start"] + row["bytes"])
        if _digest(data) != int(row["digest"]):
            self.path.unlink(missing_ok=True)
            raise RunError("the cached tokens were damaged, and are removed; try again", self.path)
        tokens = np.frombuffer(data, "<u4", row["length"])
        ids = (tokens % TYPE_BIT).astype(np.int32)
        starts = tuple(np.flatnonzero(tokens & START_BIT).tolist())
        type_start = int((tokens & TYPE_BIT).argmax())
        metadata = json.loads(data[tokens.nbytes :] or "null")
        file, line = self.files[row["file"]], int(row["line"])
        return Example(ids, tokens >= LOSS_BIT, file, line, metadata, starts, type_start)


class Examples(Sequence[Example]):
    """A lazy sequence of examples from token stores. Each is read when it is accessed."""

    def __init__(self, stores: Sequence[Store], rows: HostArray):
        self.stores, self.rows = stores, rows

    @classmethod
    def of(cls, stores: Sequence[Store]) -> Self:
        rows = np.concatenate([store.rows for store in stores])
        rows["store"] = np.repeat(range(len(stores)), [len(store.rows) for store in stores])
        for store in stores:
            store.rows = store.rows[:0].copy()  # one copy is enough
        return cls(stores, rows)

    def __add__(self, other: "Examples") -> "Examples":
        rows = np.concatenate([self.rows, other.rows])
        rows["store"][len(self) :] += len(self.stores)
        return Examples([*self.stores, *other.stores], rows)

    @property
    def lengths(self) -> HostArray:
        return self.rows["length"]

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice | HostArray) -> "Examples": ...

    def __getitem__(self, index: int | slice | HostArray) -> "Example | Examples":
        if isinstance(index, slice | np.ndarray):
            return Examples(self.stores, self.rows[index])
        row = self.rows[index]
        return self.stores[int(row["store"])].example(row)
