"""Tokenised rows in a file of the cache, which is mapped into memory.

It holds each row's tokens and note, then the rows' index, then notes as JSON, and last a footer.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np

from engine.data.examples import SIZES, Example
from engine.data.splitting import ONE_TEXT, PromptKeys
from engine.errors import RunError
from engine.formats.files import written_aside
from engine.formats.mapping import MappedFile
from engine.graph.dtypes import HostArray

FORMAT_VERSION = 3
TRAINED, SEAM = np.uint32(1 << 31), np.uint32(1 << 30)  # the bits of a token that say so
ROW = np.dtype(
    [
        *[("start", "<i8"), ("digest", "<u8"), ("line", "<i8")],
        *SIZES.descr,
        *[("trained", "<i4"), ("bytes", "<i4"), ("file", "<i4"), ("store", "<i4")],
        *[("label", "<i4"), ("prompt_keys", "<u4", 5)],
    ]
)
PACKED_ROW = struct.Struct("<qQq8i5I")
FOOTER = struct.Struct(
    "<QQII"
)  # where the index starts, the rows, the version, a checksum of index and notes


class Entry(NamedTuple):
    """An example, with what the index has on it besides its sizes."""

    example: Example
    file: int = 0  # its number in the source
    line: int = 0
    label: int = 0  # its number in the notes
    prompt_keys: PromptKeys = ONE_TEXT


def _packed(example: Example) -> bytes:
    tokens: HostArray = example.ids.astype("<u4") | example.trained * TRAINED
    if example.seam:
        tokens[example.seam] |= SEAM
    note = "" if example.note is None else json.dumps(example.note, default=str)
    return tokens.tobytes() + note.encode()


def _digest(packed: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest(), "little")


def digest_of(example: Example) -> np.uint64:
    """As the index has it."""
    return np.uint64(_digest(_packed(example)))


def write_store(
    path: Path, entries: Iterable[Entry], notes: Callable[[], Mapping[str, Any]]
) -> None:
    """Write a store's file. `notes` is called after the last entry."""
    index, start = bytearray(), 0
    with written_aside(path) as draft, draft.open("wb") as file:
        for example, number, line, label, keys in entries:
            packed = _packed(example)
            counts = *example.sizes, example.trained_count, len(packed)
            index += PACKED_ROW.pack(start, _digest(packed), line, *counts, number, 0, label, *keys)
            start += file.write(packed)
        count = len(index) // ROW.itemsize
        index += json.dumps(notes()).encode()
        file.write(index)
        file.write(FOOTER.pack(start, count, FORMAT_VERSION, zlib.crc32(index)))


class Store:
    def __init__(self, path: Path, files: Sequence[str]):
        """Raises ValueError or OSError if it is missing or damaged."""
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
        packed = self._map.read(row["start"], row["start"] + row["bytes"])
        if _digest(packed) != int(row["digest"]):
            self.path.unlink(missing_ok=True)
            raise RunError("the cached tokens were damaged, and are removed; try again", self.path)
        tokens = np.frombuffer(packed, "<u4", row["length"])
        ids, seam = (tokens % SEAM).astype(np.int32), int((tokens & SEAM).argmax())
        note = json.loads(packed[tokens.nbytes :] or "null")
        return Example(
            ids, tokens >= TRAINED, self.files[row["file"]], int(row["line"]), note, seam
        )


class Examples(Sequence[Example]):
    """Some rows of some stores. Each is read when it is asked for."""

    def __init__(self, stores: Sequence[Store], rows: HostArray):
        self.stores, self.rows = stores, rows

    @staticmethod
    def of(stores: Sequence[Store]) -> Examples:
        rows = np.concatenate([store.rows for store in stores])
        rows["store"] = np.repeat(range(len(stores)), [len(store.rows) for store in stores])
        for store in stores:
            store.rows = store.rows[:0].copy()  # one copy is enough
        return Examples(stores, rows)

    @property
    def lengths(self) -> HostArray:
        return self.rows["length"]

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice | HostArray) -> Examples: ...

    def __getitem__(self, index: int | slice | HostArray) -> Example | Examples:
        if isinstance(index, slice | np.ndarray):
            return Examples(self.stores, self.rows[index])
        row = self.rows[index]
        return self.stores[int(row["store"])].example(row)
