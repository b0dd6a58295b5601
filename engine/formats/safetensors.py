"""Safetensors files, read and written one tensor at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from engine.errors import InputError
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray

CODES = {dtypes.float32: "F32", dtypes.float16: "F16", dtypes.bfloat16: "BF16"}


PIECE = 1 << 20  # values read at once, where a whole tensor need not be


class Entry(NamedTuple):
    file: Path
    offset: int  # of its first byte
    shape: tuple[int, ...]
    dtype: DType


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The tensors' descriptions, which the library has checked, and where their data starts."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            return header, file.tell()
    except (SafetensorError, OSError) as error:
        raise InputError(f"not a readable safetensors file: {error}", path) from None


class TensorFiles:
    """The tensors of one or more files, of floats or, if `quantized`, also of bytes.

    They are read rather than mapped, as a mapped file's pages would count as this process's memory.
    """

    def __init__(self, paths: Iterable[Path], quantized: bool = False):
        self.entries: dict[str, Entry] = {}
        types = {code: dtype for dtype, code in CODES.items()}
        types |= {"U8": dtypes.uint8} if quantized else {}
        for path in paths:
            header, start = _header(path)
            for name, tensor in header.items():
                if tensor["dtype"] not in types:
                    message = f"{name} is stored as {tensor['dtype']}; expected F32, F16 or BF16"
                    raise InputError(message, path)
                if name in self.entries:
                    raise InputError(f"{name} is also in {self.entries[name].file.name}", path)
                offset = start + tensor["data_offsets"][0]
                self.entries[name] = Entry(
                    path, offset, (*tensor["shape"],), types[tensor["dtype"]]
                )

    def read(self, name: str) -> HostArray:
        file, offset, shape, dtype = self.entries[name]
        return np.fromfile(file, dtype, math.prod(shape), offset=offset).reshape(shape)

    def pieces(self, name: str) -> Iterator[HostArray]:
        """A tensor's values in order, PIECE at a time."""
        file, offset, shape, dtype = self.entries[name]
        for start in range(0, math.prod(shape), PIECE):
            count = min(PIECE, math.prod(shape) - start)
            yield np.fromfile(file, dtype, count, offset=offset + start * dtype.itemsize)


def check_shapes(
    found: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]], place: Path
) -> None:
    """Stop unless a checkpoint has exactly the weights that its configuration describes."""
    for problem, names in (
        ("is missing", [name for name in expected if name not in found]),
        ("would not be used", [name for name in found if name not in expected]),
    ):
        if names:
            others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise InputError(f"the weight {names[0]} {problem}{others}", place)
    for name, shape in expected.items():
        if found[name] != shape:
            message = f"the weight {name} has the shape {list(found[name])}; expected {list(shape)}"
            raise InputError(message, place)


def write_tensors(
    path: Path,
    layout: Mapping[str, tuple[tuple[int, ...], DType]],
    values: Callable[[str], HostArray],
) -> int:
    """Returns the bytes of data written. The library's writer would need every tensor at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names = sorted(layout, key=lambda name: -layout[name][1].itemsize)  # keeps each aligned
    end = 0
    for name in names:
        shape, dtype = layout[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.ascontiguousarray(values(name), layout[name][1]).view(np.uint8).data)
    return end
