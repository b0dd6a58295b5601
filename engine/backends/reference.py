"""The primitives in plain NumPy, computed in float64: what every other kernel must agree with."""

import resource
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from engine.backends.protocol import Backend, Call, Kernel, round_up
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Op
from engine.ops.elementwise import FUNCTIONS, Map
from engine.ops.indexing import Gather, Scatter
from engine.ops.matmul import AddMatmul, Matmul
from engine.ops.reduce import Reduce

CACHE_LINE = 64


def as_numpy(array: Array) -> HostArray:
    """A NumPy view of an array in host memory."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    strides = [stride * array.dtype.itemsize for stride in array.strides]
    return np.ndarray(array.shape, array.dtype, array.memory.owner, array.offset, strides)


def _exact(x: HostArray) -> HostArray:
    return x.astype(np.float64) if x.dtype in dtypes.FLOATS else x.copy()


def _map(op: Map, *arrays: HostArray) -> None:
    inputs, outputs = arrays[: -len(op.results)], arrays[-len(op.results) :]
    values = [_exact(x) for x in inputs]
    for step in op.steps:
        value: Any
        if step.function == "constant":
            value = float(step.literal) if step.dtype in dtypes.FLOATS else int(step.literal)
        elif step.function == "index":
            value = np.arange(outputs[0].size)
        else:
            value = FUNCTIONS[step.function].numpy(*(values[i] for i in step.operands))
        values.append(np.asarray(value, np.float64 if step.dtype in dtypes.FLOATS else step.dtype))
    for output, result in zip(outputs, op.results, strict=True):
        output[...] = values[result]


def _reduce(op: Reduce, x: HostArray, output: HostArray) -> None:
    if op.kind == "sum":
        output[...] = _exact(x).sum(op.axis, keepdims=True)
    else:
        output[...] = _exact(x).max(op.axis, keepdims=True, initial=-np.inf)


def _matmul(op: Matmul, a: HostArray, b: HostArray, output: HostArray) -> None:
    output[...] = _exact(a) @ _exact(b)


def _add_matmul(op: AddMatmul, _: HostArray, a: HostArray, b: HostArray, total: HostArray) -> None:
    columns = total[:, op.start : op.start + b.shape[1]]
    columns[...] = _exact(columns) + _exact(a) @ _exact(b)


def _gather(op: Gather, table: HostArray, index: HostArray, output: HostArray) -> None:
    output[...] = table[index]


def _scatter(
    op: Scatter, _: HostArray, index: HostArray, rows: HostArray, table: HostArray
) -> None:
    if op.add:
        total = _exact(table)
        np.add.at(total, index, _exact(rows))
        table[...] = total
    else:
        table[index] = rows


def _kernel(function: Callable[..., None]) -> Kernel:
    def bind(op: Op, call: Call) -> list[Callable[[], None]]:
        return [partial(function, op, *map(as_numpy, [*call.inputs, *call.outputs]))]

    return Kernel(bind)


KERNELS: dict[type[Op], Kernel] = {
    Map: _kernel(_map),
    Reduce: _kernel(_reduce),
    Matmul: _kernel(_matmul),
    AddMatmul: _kernel(_add_matmul),
    Gather: _kernel(_gather),
    Scatter: _kernel(_scatter),
}


class ReferenceBackend(Backend):
    name = "reference"
    kernels = KERNELS
    precisions: Sequence[dtypes.DType] = (dtypes.float32, dtypes.bfloat16)
    micro_tokens = 256  # expanded attention holds tokens x tokens scores for every head

    def bucket(self, size: int) -> int:
        return size if size <= 16 else round_up(size, 8)

    def record(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        def replay() -> None:
            with np.errstate(all="ignore"):  # infinities are values, as in every other back end
                for launch in launches:
                    launch()

        return replay

    def allocate(self, nbytes: int) -> Memory:
        block = np.zeros(nbytes + CACHE_LINE, np.uint8)
        aligned = block[-block.ctypes.data % CACHE_LINE :]
        return Memory(self, aligned.ctypes.data, nbytes, aligned)

    def write(self, array: Array, values: HostArray) -> None:
        as_numpy(array)[...] = values

    def read(self, array: Array) -> HostArray:
        return as_numpy(array).copy()

    def peak_bytes(self) -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024
