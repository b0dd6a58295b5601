"""Safetensors files, read and written a chunk at a time."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from engine.errors import InputError
from engine.formats.stamps import Stamp
from engine.formats.weights import TensorInfo, Weights, finite
from engine.graph import dtypes
from engine.graph.dtypes import HostArray

FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT_CODES = {dtypes.float32: "F32", dtypes.float16: "F16", dtypes.bfloat16: "BF16"}
CODES = FLOAT_CODES | {dtypes.uint8: "U8", FLOAT8: "F8_E4M3"}


class Place(NamedTuple):
    """The position of a tensor's data in a file."""

    file: Path
    offset: int  # of a tensor's first byte


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Return a file's header, validated by the library, and the offset where its data starts."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            return header, file.tell()
    except (SafetensorError, OSError) as error:
        raise InputError(f"not a readable safetensors file: {error}", path) from None


class TensorFiles(Weights):
    """The tensors in one or more safetensors files: floats and, if `quantized`, uint8 and FP8.

    They are read rather than mapped, as a mapped file's pages would count as this process's memory.
    Tensors whose names end in one of `skip` are left out, whatever their dtype.
    """

    def __init__(self, paths: Iterable[Path], quantized: bool = False, skip: tuple[str, ...] = ()):
        self.infos: dict[str, TensorInfo] = {}
        self.places: dict[str, Place] = {}
        self.scalars: set[str] = set()  # which have no axis in the file, and one in `infos`
        types = {code: dtype for dtype, code in (CODES if quantized else FLOAT_CODES).items()}
        self.stamps = {path: Stamp.of(path) for path in paths}
        for path in self.stamps:
            header, start = read_header(path)
            for name, tensor in header.items():
                if name.endswith(skip):
                    continue
                if tensor["dtype"] not in types:
                    message = f"{name} is stored as {tensor['dtype']}; expected F32, F16 or BF16"
                    raise InputError(message, path)
                if name in self.places:
                    raise InputError(f"{name} is also in {self.places[name].file.name}", path)
                self.infos[name] = TensorInfo((*tensor["shape"],) or (1,), types[tensor["dtype"]])
                self.scalars |= set() if tensor["shape"] else {name}
                self.places[name] = Place(path, start + tensor["data_offsets"][0])

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        (file, offset), ((_, *row), dtype) = self.places[name], self.infos[name]
        offset += start * math.prod(row) * dtype.itemsize
        values = self.stamps[file].read(dtype, (stop - start) * math.prod(row), offset)
        return values.reshape(stop - start, *row)


class TensorWriter:
    """A writer that takes tensors in chunks and in any order. The library's needs all at once."""

    def __init__(self, files: Mapping[Path, Mapping[str, TensorInfo]]):
        self.infos = {name: info for infos in files.values() for name, info in infos.items()}
        self.places: dict[str, Place] = {}
        for path, infos in files.items():
            self._write_header(path, infos)

    def _write_header(self, path: Path, infos: Mapping[str, TensorInfo]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in sorted(infos, key=lambda name: -infos[name].dtype.itemsize):  # keeps alignment
            start, end = end, end + infos[name].nbytes
            shape, dtype = infos[name]
            header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        start = path.write_bytes(len(text).to_bytes(8, "little") + text)
        self.places |= {x: Place(path, start + header[x]["data_offsets"][0]) for x in infos}

    def write(
        self, name: str, chunks: Iterable[HostArray], start: int = 0, stop: int | None = None
    ) -> None:
        """Write a tensor, or only `tensor[start:stop]`."""
        (path, offset), info = self.places[name], self.infos[name]
        row_bytes = math.prod(info.shape[1:]) * info.dtype.itemsize
        with path.open("r+b") as file:
            file.seek(offset + start * row_bytes)
            for chunk in chunks:
                assert info.dtype not in dtypes.HALVES or chunk.dtype == info.dtype, "not rounded"
                file.write(np.ascontiguousarray(chunk, info.dtype).view(np.uint8).data)
            assert file.tell() == offset + (info.nbytes if stop is None else stop * row_bytes), name


def write_tensors(path: Path, tensors: Weights) -> None:
    writer = TensorWriter({path: tensors.infos})
    for name in tensors.infos:
        writer.write(name, finite(name, tensors.chunks(name)))
