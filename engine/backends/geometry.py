"""Array layouts, and ways to decompose ops, that the CPU, CUDA and WebGPU back ends share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, Literal, NamedTuple, cast

from engine.backends.protocol import Call, Kernel
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.shapes import Scratch, Spec
from engine.graph.tensor import Node, Op, Tensor
from engine.ops import nf4
from engine.ops.matmul import AddMatmul, Matmul

Access = Literal["contiguous", "broadcast", "strided"]


class LoopNest(NamedTuple):
    """The fewest nested loops that visit every element of some arrays together."""

    shape: list[int]
    strides: list[list[int]]  # for each array

    def accesses(self) -> tuple[Access, ...]:
        """Return how each array is accessed in the innermost loop."""
        kinds: dict[int, Access] = {0: "broadcast", 1: "contiguous"}
        return tuple(kinds.get(strides[-1], "strided") for strides in self.strides)


def loop_nest(arrays: Sequence[Array], shape: tuple[int, ...]) -> LoopNest:
    """Coalesce axes into loops, at least two, so one kernel serves dense and strided rows alike."""
    steps = zip(*(array.broadcast(shape).strides for array in arrays), strict=True)
    axes: list[tuple[int, Sequence[int]]] = []
    for length, step in zip(shape, steps, strict=True):
        if length == 1:
            continue
        if axes and all(a == b * length for a, b in zip(axes[-1][1], step, strict=True)):
            length *= axes.pop()[0]
        axes.append((length, step))
    while len(axes) < 2:
        axes.insert(0, (1, [1] * len(arrays)))
    strides = [[step[i] for _, step in axes] for i in range(len(arrays))]
    return LoopNest([length for length, _ in axes], strides)


def as_rows(array: Array) -> tuple[int, int, int, int]:
    """Return the address, row stride, rows and columns of a matrix, or of a vector as one row."""
    if len(array.shape) == 1:
        return array.address, 0, 1, array.shape[0]
    return array.address, array.strides[0], array.shape[0], array.shape[1]


def sizes_around(array: Array, axis: int) -> tuple[int, int, int]:
    """Return the number of elements before, along and after an axis."""
    return math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :])


def blas_layout(matrix: Array) -> tuple[bool, int]:
    """Return whether a matrix is stored transposed, and its leading dimension."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    if column_stride == 1:
        return False, max(row_stride, columns, 1)
    return True, max(column_stride, rows, 1)


def in_float32(
    kernel: Kernel, copy: Callable[[Array, Array], Iterable[Any]], *, upcast_inputs: bool
) -> Kernel:
    """Wrap `kernel` to write float32 scratch, which is then rounded once to its 16-bit outputs.

    `copy` returns the launches that convert a source to a target. Of the inputs, only matrices
    are upcast, which leaves a packed weight as it is.
    """

    def is_upcast(x: Tensor | Array) -> bool:
        return upcast_inputs and x.dtype in dtypes.HALVES and len(x.shape) == 2

    def scratch(node: Node) -> list[Scratch]:
        halves = [
            *filter(is_upcast, node.inputs),
            *(x for x in node.outputs if x.dtype in dtypes.HALVES),
        ]
        return [*(Spec(x.shape, dtypes.float32) for x in halves), *kernel.scratch(node)]

    def bind(op: Op, call: Call) -> Iterator[Any]:
        buffers = iter(call.scratch)
        inputs = [next(buffers) if is_upcast(x) else x for x in call.inputs]
        outputs = [next(buffers) if x.dtype in dtypes.HALVES else x for x in call.outputs]
        yield from convert(call.inputs, inputs)
        if op.in_place:
            yield from convert(call.outputs, outputs)
        yield from kernel.bind(op, Call(inputs, outputs, list(buffers)))
        yield from convert(outputs, call.outputs)

    def convert(sources: Sequence[Array], targets: Sequence[Array]) -> Iterator[Any]:
        pairs = zip(sources, targets, strict=True)
        return (launch for x, y in pairs if x is not y for launch in copy(x, y))

    return Kernel(bind, kernel.accepts, scratch)


class GemmArgs(NamedTuple):
    """The operands of one GEMM: output = a @ b, or output += a @ b."""

    a: Array
    b: Array
    output: Array
    accumulate: bool = False


def gemms(op: Matmul | AddMatmul, call: Call) -> Iterator[GemmArgs]:
    """Yield the GEMMs that make up a matmul node, one for each matrix of a batch."""
    (a, b), (output,) = call.inputs[-2:], call.outputs
    if len(output.shape) > 2:
        for i in range(output.shape[0]):
            yield from gemms(op, Call([a.select(i), b.select(i)], [output.select(i)], []))
        return
    a, b = (x.permute((1, 0)) if t else x for x, t in zip((a, b), op.transposed, strict=True))
    yield GemmArgs(a, b, output, accumulate=op.in_place)


class Dequantize(NamedTuple):
    """The operands of a kernel that dequantizes an NF4 matrix."""

    matrix: nf4.Stored[Array]
    target: Array  # dense


class Nf4Gemv(NamedTuple):
    """The operands of output += x @ W', read from W's NF4 codes. W's rows are whole blocks."""

    matrix: nf4.Stored[Array]
    x: Array
    output: Array


def nf4_scratch(node: Node) -> list[Spec]:
    op = cast(nf4.Nf4Linear, node.op)
    return [Spec((sum(op.rows), op.columns), node.inputs[0].dtype)]


def nf4_work(
    op: nf4.Nf4Linear, call: Call, gemv_rows: int
) -> Iterator[Dequantize | GemmArgs | Nf4Gemv]:
    """Yield an NF4 matmul's steps. Up to `gemv_rows` rows, dequantizing the weight does not pay."""
    (_, x, *stored), (output,), (weight, *_) = call
    matrices = nf4.matrices(stored)
    if x.shape[0] <= gemv_rows and not op.backward and op.columns % nf4.BLOCK == 0:
        yield from map(Nf4Gemv, matrices, repeat(x), output.split(1, op.rows))
    else:
        yield from map(Dequantize, matrices, weight.split(0, op.rows))
        b = weight if op.backward else weight.permute((1, 0))
        yield GemmArgs(x, b, output, accumulate=True)


def sort_scratch(node: Node) -> list[Spec]:
    """Return room for a GPU's sort by expert: each token's rank in an expert, and their counts."""
    shape = node.inputs[0].shape
    return [Spec(shape, dtypes.int32), Spec(shape[1:], dtypes.int32)]
