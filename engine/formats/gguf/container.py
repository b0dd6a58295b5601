"""A reader and a writer of the GGUF container: its metadata and tensors."""

import math
import mmap
import shutil
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType

from engine.errors import InputError
from engine.formats.stamps import Stamp
from engine.formats.weights import TensorInfo, Weights
from engine.graph import dtypes
from engine.graph.dtypes import HostArray

FLOATS = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
STRUCT_CODES = {
    **{ValueType.UINT8: "B", ValueType.UINT16: "H", ValueType.UINT32: "I", ValueType.UINT64: "Q"},
    **{ValueType.INT8: "b", ValueType.INT16: "h", ValueType.INT32: "i", ValueType.INT64: "q"},
    **{ValueType.FLOAT32: "f", ValueType.FLOAT64: "d", ValueType.BOOL: "?"},
}


def block_of(kind: str) -> tuple[int, int]:
    """Return the number of values and of bytes in one block of a ggml type, such as Q4_K."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


class Stored(NamedTuple):
    """The shape and ggml type of a tensor in a GGUF file."""

    shape: tuple[int, ...]  # in NumPy's order
    kind: str

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The shape with any experts' matrices stacked, as a tensor is read and written."""
        *outer, columns = self.shape
        return (math.prod(outer), columns) if outer else self.shape

    @property
    def row_bytes(self) -> int:
        values, nbytes = block_of(self.kind)
        return self.shape[-1] // values * nbytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


class _Writer(gguf.GGUFWriter):
    def _pack_val(
        self, val: Any, vtype: ValueType, add_vtype: bool, sub_type: ValueType | None = None
    ) -> bytes:
        """Pack arrays in bulk. The library's loop takes half a second on a small vocabulary."""
        if vtype != ValueType.ARRAY:
            return super()._pack_val(val, vtype, add_vtype, sub_type)
        item = ValueType.get_type(val[0])
        if item == ValueType.STRING:
            items = b"".join(map(_packed, val))
        else:
            items = struct.pack(f"<{len(val)}{STRUCT_CODES[item]}", *val)
        return struct.pack("<IIQ", vtype, item, len(val)) + items


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Stored],
    chunks: Iterable[HostArray],
) -> None:
    """Write a GGUF file. `chunks` are the tensors' bytes in order; none spans two tensors."""
    writer = _Writer(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            kind = ValueType.UINT32 if type(value) is int else ValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        ggml_type = gguf.GGMLQuantizationType[tensor.kind]
        writer.add_tensor_info(name, tensor.shape, dtypes.float32, tensor.nbytes, ggml_type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    remaining = iter(chunks)
    with path.open("ab") as file:  # the library needs each whole tensor in memory
        for tensor in tensors.values():
            writer.write_padding(file, file.tell())
            end = file.tell() + tensor.nbytes
            while file.tell() < end:
                file.write(next(remaining).data)
        writer.write_padding(file, file.tell())


def _packed(text: str) -> bytes:
    return len(encoded := text.encode()).to_bytes(8, "little") + encoded


class _Cursor:
    """A parser of a GGUF header. The library's reader takes many seconds on a vocabulary."""

    def __init__(self, content: mmap.mmap):
        self.content, self.position = content, 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self.content, self.position)
        self.position += count * struct.calcsize(f"<{code}")
        return values

    def text(self) -> str:
        (length,) = self.numbers("Q")
        return bytes(self.numbers("s", length)[0]).decode()

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != ValueType.ARRAY:
            return self.text() if kind == ValueType.STRING else self.numbers(STRUCT_CODES[kind])[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind == ValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(STRUCT_CODES[kind], count))


class GgufFile(Weights):
    """The metadata and tensors of a GGUF file. Quantized tensors are read as float32."""

    def __init__(self, path: Path):
        self.path, self._stamp = path, Stamp.of(path)
        self.tensors: dict[str, Stored] = {}
        self._offsets: dict[str, int] = {}
        try:
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise InputError("not a GGUF file", path)
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    self._read_header(_Cursor(content))
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}", path) from None
        except (struct.error, ArithmeticError, LookupError, TypeError, ValueError):
            raise InputError("this GGUF file's header is damaged or cut short", path) from None
        self.infos = {
            name: TensorInfo(x.matrix_shape, FLOATS.get(x.kind, dtypes.float32))
            for name, x in self.tensors.items()
        }

    def _read_header(self, cursor: _Cursor) -> None:
        (_, version), (tensors, keys) = cursor.numbers("I", 2), cursor.numbers("Q", 2)
        if version not in (2, 3):
            raise InputError(f"GGUF version {version} is not supported", self.path)
        self.metadata: dict[str, Any] = {cursor.text(): cursor.value() for _ in range(keys)}
        alignment, end = self.metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT), 0
        for _ in range(tensors):
            name, shape = cursor.text(), cursor.numbers("Q", *cursor.numbers("I"))[::-1]
            tensor = Stored(shape, gguf.GGMLQuantizationType(*cursor.numbers("I")).name)
            (offset,) = cursor.numbers("Q")
            if offset != end + -end % alignment or shape[-1] % block_of(tensor.kind)[0]:
                raise ValueError(name)
            self.tensors[name], self._offsets[name], end = tensor, offset, offset + tensor.nbytes
        self._header_bytes, self._alignment = cursor.position, alignment
        self._start = cursor.position + -cursor.position % alignment
        if end and (missing := self._start + end - len(cursor.content)) > 0:
            raise InputError(f"this GGUF file is cut short, by {missing:,} bytes", self.path)

    def copy_to(self, target: Path, replaced: Mapping[str, str]) -> None:
        """Write a copy in whose metadata some strings are replaced by others."""
        with self.path.open("rb") as source, target.open("wb") as copy:
            header = source.read(self._header_bytes)
            for old, new in replaced.items():
                header = header.replace(_packed(old), _packed(new))
            copy.write(header + bytes(-len(header) % self._alignment))
            source.seek(self._start)
            shutil.copyfileobj(source, copy)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        tensor = self.tensors[name]
        (height, *row), kind = tensor.matrix_shape, tensor.kind
        width = tensor.nbytes // height
        offset = self._start + self._offsets[name] + start * width
        data = self._stamp.read(dtypes.uint8, (stop - start) * width, offset)
        if kind in FLOATS:
            return data.view(FLOATS[kind]).reshape(stop - start, *row)
        try:
            with np.errstate(all="ignore"):  # damaged values are found when the model runs
                values = gguf.dequantize(data.reshape(-1, width), gguf.GGMLQuantizationType[kind])
        except (NotImplementedError, ValueError):
            message = f"{name} is stored as {kind}, which cannot be read"
            raise InputError(message, self.path) from None
        return values.reshape(stop - start, *row)
