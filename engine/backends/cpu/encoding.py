"""Encoding rows as ggml's tensor types, on every core."""

from typing import Any, NamedTuple

import numpy as np

from engine.backends.cpu.native import KernelModule, NativeKernel, over
from engine.backends.cpu.pool import Schedule, worker_count
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import HostArray

ggml, rows = KernelModule("ggml"), KernelModule("rows")

FLOATS = {"F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
QUANTIZED: dict[str, tuple[NativeKernel, tuple[int, ...]]] = {
    "Q4_0": (ggml.simple, (32, 4, False)),
    "Q4_1": (ggml.simple, (32, 4, True)),
    "Q5_0": (ggml.simple, (32, 5, False)),
    "Q5_1": (ggml.simple, (32, 5, True)),
    "Q8_0": (ggml.simple, (32, 8, False)),
    "Q4_K": (ggml.k_with_offsets, (32, 4)),
    "Q5_K": (ggml.k_with_offsets, (32, 5)),
    "Q6_K": (ggml.k_centred, (16,)),
}
SCRATCH = 512  # words for each worker: a block's weights, and then its levels


class Encoded(NamedTuple):
    data: HostArray  # bytes
    squared_error: float
    squared_length: float  # of the values


def encode(values: HostArray, kind: str, row_bytes: int, importance: HostArray | None) -> Encoded:
    """`importance` says for each column how much an error there matters."""
    height, width = values.shape
    data, errors = np.empty((height, row_bytes), np.uint8), np.empty((height, 2), np.float32)
    x = source = _lent(np.ascontiguousarray(values))
    launches = []
    if values.dtype != dtypes.float32:
        x = _lent(np.empty(values.shape, np.float32))
        launches.append(over(rows.convert, height, width, source, x))
    operands: tuple[Any, ...]
    if kind in FLOATS:
        kernel, operands = ggml.floats, (_lent(data.view(FLOATS[kind])), _lent(errors))
    else:
        kernel, settings = QUANTIZED[kind]
        columns = None if importance is None else _lent(importance.astype(np.float32))
        scratch = np.empty((worker_count(), SCRATCH), np.float32)
        operands = (columns, _lent(data), _lent(errors), _lent(scratch), *settings)
    Schedule([*launches, over(kernel, height, width, x, *operands)])()
    return Encoded(data, *errors.sum(axis=0, dtype=np.float64).tolist())


def _lent(values: HostArray) -> Array:
    """A dense NumPy array as a kernel's operand. It belongs to no device."""
    memory = Memory(None, values.ctypes.data, values.nbytes, values)  # type: ignore[arg-type]
    return Array.dense(memory, 0, values.shape, values.dtype)
