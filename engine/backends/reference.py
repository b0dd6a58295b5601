"""The reference back end: the primitive ops in NumPy and float64, which all kernels must match."""

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from engine.backends import reference_experts as experts
from engine.backends import reference_recurrences as recurrences
from engine.backends.protocol import Backend, Call, Kernel, round_up
from engine.graph import dtypes
from engine.graph.array import Array, Memory
from engine.graph.dtypes import HostArray
from engine.graph.graph import Graph
from engine.graph.shapes import Sizes, concrete
from engine.graph.tensor import Node, Op
from engine.host import resources
from engine.ops.causal_conv import CausalConv, CausalConvBackward
from engine.ops.constants import parsed
from engine.ops.delta_rule import DeltaRule, DeltaRuleBackward
from engine.ops.elementwise import Map, exactly
from engine.ops.grouped_matmul import GroupedMatmul, GroupedWeightGrad
from engine.ops.indexing import Gather, Scatter
from engine.ops.matmul import AddMatmul, Matmul, MatmulOp
from engine.ops.reduce import Reduce
from engine.ops.routing import SortByExpert

CACHE_LINE = 64
INTERPRETER_BYTES = 100 << 20  # with NumPy and the command's other libraries
NODE_BYTES = 6 << 10  # a node's Python objects, and its launches in every binding


def as_numpy(array: Array) -> HostArray:
    """Return a NumPy view of an array in host memory."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    strides = [stride * array.dtype.itemsize for stride in array.strides]
    return np.ndarray(array.shape, array.dtype, array.memory.owner, array.offset, strides)


def _exact(x: HostArray) -> HostArray:
    return x.astype(dtypes.exact(x.dtype))


def _map(op: Map, *arrays: HostArray) -> None:
    inputs, outputs = arrays[: -len(op.results)], arrays[-len(op.results) :]
    values = [_exact(x) for x in inputs]
    for step in op.steps:
        if step.function == "constant":
            value = parsed(step.literal, step.dtype)
            values.append(np.array(value, dtypes.exact(step.dtype)))
        elif step.function == "index":
            values.append(np.arange(outputs[0].size, dtype=step.dtype))
        else:
            values.append(exactly(step.function, [values[i] for i in step.operands], step.dtype))
    for output, result in zip(outputs, op.results, strict=True):
        output[...] = values[result]


def _reduce(op: Reduce, x: HostArray, output: HostArray) -> None:
    if op.kind == "sum":
        output[...] = _exact(x).sum(op.axis, keepdims=True)
    else:
        output[...] = _exact(x).max(op.axis, keepdims=True)


def _matmul(op: MatmulOp, *arrays: HostArray) -> None:
    *factors, output = arrays[-3:]
    a, b = (_exact(x.mT if t else x) for x, t in zip(factors, op.transposed, strict=True))
    output[...] = _exact(output) + a @ b if op.in_place else a @ b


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
    AddMatmul: _kernel(_matmul),
    Gather: _kernel(_gather),
    Scatter: _kernel(_scatter),
    CausalConv: _kernel(recurrences.causal_conv),
    CausalConvBackward: _kernel(recurrences.causal_conv_backward),
    DeltaRule: _kernel(recurrences.delta_rule),
    DeltaRuleBackward: _kernel(recurrences.delta_rule_backward),
    SortByExpert: _kernel(experts.sort_by_expert),
    GroupedMatmul: _kernel(experts.grouped_matmul),
    GroupedWeightGrad: _kernel(experts.grouped_weight_grad),
}


class ReferenceBackend(Backend):
    """The back end that runs only the primitive ops, in NumPy, and expands all others."""

    name = "reference"
    kernels = KERNELS
    precisions: Sequence[dtypes.DType] = (dtypes.float32, *dtypes.HALVES)
    micro_tokens = 256  # expanded attention holds tokens x tokens scores for every head
    min_micro_tokens = 128
    bindings_kept = 4
    int8_levels = 127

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
        block[:: mmap.PAGESIZE] = 0  # commit the pages now, so a run cannot run out of them later
        aligned = block[-block.ctypes.data % CACHE_LINE :]
        return Memory(self, aligned.ctypes.data, nbytes, aligned)

    def write(self, array: Array, values: HostArray) -> None:
        as_numpy(array)[...] = values

    def read(self, array: Array) -> HostArray:
        return as_numpy(array).copy()

    def copy(self, array: Array, source: Array) -> None:
        ctypes.memmove(array.address, source.address, array.size * array.dtype.itemsize)

    def peak_bytes(self) -> int:
        return resources.peak_bytes()

    def available_bytes(self) -> int:
        return resources.available_bytes()

    def overhead(self, programs: Sequence[Graph], sizes: Sizes, host_bytes: int) -> int:
        def copy_bytes(node: Node) -> int:
            """Return the bytes of the float64 copies of a node's operands and of a map's steps."""
            tensors = [*node.inputs, *node.outputs]
            if isinstance(node.op, Map):
                tensors += node.outputs[:1] * len(node.op.steps)
            return 8 * sum(math.prod(concrete(x.shape, sizes)) for x in tensors)

        nodes = [node for graph in programs for node in graph.nodes]
        largest = max(copy_bytes(node) for node in nodes if type(node.op) in self.kernels)
        return INTERPRETER_BYTES + host_bytes + largest + len(nodes) * NODE_BYTES
