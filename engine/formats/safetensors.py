"""Safetensors files, read and written a piece at a time."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from engine.errors import InputError
from engine.formats.stamps import Stamp
from engine.formats.weights import Form, Weights, finite
from engine.graph import dtypes
from engine.graph.dtypes import HostArray

CODES = {dtypes.float32: "F32", dtypes.float16: "F16", dtypes.bfloat16: "BF16", dtypes.uint8: "U8"}


class Place(NamedTuple):
    file: Path
    offset: int  # of a tensor's first byte


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """The tensors' descriptions, which the library has checked, and where their data starts."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            return header, file.tell()
    except (SafetensorError, OSError) as error:
        raise InputError(f"not a readable safetensors file: {error}", path) from None


class TensorFiles(Weights):
    """The tensors of one or more files, of floats or, if `quantized`, also of bytes.

    They are read rather than mapped, as a mapped file's pages would count as this process's memory.
    Those whose names end as `unused` says are left out, whatever their type.
    """

    def __init__(
        self, paths: Iterable[Path], quantized: bool = False, unused: tuple[str, ...] = ()
    ):
        self.forms: dict[str, Form] = {}
        self.places: dict[str, Place] = {}
        types = {code: dtype for dtype, code in CODES.items() if quantized or code != "U8"}
        self.stamps = {path: Stamp.of(path) for path in paths}
        for path in self.stamps:
            header, start = read_header(path)
            for name, tensor in header.items():
                if name.endswith(unused):
                    continue
                if tensor["dtype"] not in types:
                    message = f"{name} is stored as {tensor['dtype']}; expected F32, F16 or BF16"
                    raise InputError(message, path)
                if name in self.places:
                    raise InputError(f"{name} is also in {self.places[name].file.name}", path)
                self.forms[name] = Form((*tensor["shape"],) or (1,), types[tensor["dtype"]])
                self.places[name] = Place(path, start + tensor["data_offsets"][0])

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        (file, offset), ((_, *row), dtype) = self.places[name], self.forms[name]
        offset += start * math.prod(row) * dtype.itemsize
        values = self.stamps[file].read(dtype, (stop - start) * math.prod(row), offset)
        return values.reshape(stop - start, *row)


class TensorWriter:
    """Fills files with tensors in any order. The library's writer would need them all at once."""

    def __init__(self, files: Mapping[Path, Mapping[str, Form]]):
        self.forms = {name: form for forms in files.values() for name, form in forms.items()}
        self.places: dict[str, Place] = {}
        for path, forms in files.items():
            self._begin(path, forms)

    def _begin(self, path: Path, forms: Mapping[str, Form]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name in sorted(forms, key=lambda name: -forms[name].dtype.itemsize):  # keeps alignment
            start, end = end, end + forms[name].nbytes
            shape, dtype = forms[name]
            header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        start = path.write_bytes(len(text).to_bytes(8, "little") + text)
        self.places |= {x: Place(path, start + header[x]["data_offsets"][0]) for x in forms}

    def write(self, name: str, pieces: Iterable[HostArray]) -> None:
        (path, offset), form = self.places[name], self.forms[name]
        with path.open("r+b") as file:
            file.seek(offset)
            for piece in pieces:
                assert form.dtype not in dtypes.HALVES or piece.dtype == form.dtype, "not narrowed"
                file.write(np.ascontiguousarray(piece, form.dtype).view(np.uint8).data)
            assert file.tell() == offset + form.nbytes, name


def write_tensors(path: Path, tensors: Weights) -> None:
    writer = TensorWriter({path: tensors.forms})
    for name in tensors.forms:
        writer.write(name, finite(name, tensors.pieces(name)))
