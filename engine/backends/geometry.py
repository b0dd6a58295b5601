"""Strided arrays in the forms that kernels take, shared by the back ends that use pointers."""

import math
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Literal, NamedTuple, cast

from engine.backends.protocol import Call
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import Spec
from engine.graph.tensor import Node
from engine.ops import nf4
from engine.ops.head import HeadOp
from engine.ops.products import AddMatmul, Matmul

Access = Literal["contiguous", "repeated", "strided"]


class Sweep(NamedTuple):
    """The fewest nested loops that visit every element of some arrays together."""

    shape: list[int]
    strides: list[list[int]]  # for each array

    def accesses(self) -> tuple[Access, ...]:
        """How each array moves in the innermost loop."""
        kinds: dict[int, Access] = {0: "repeated", 1: "contiguous"}
        return tuple(kinds.get(strides[-1], "strided") for strides in self.strides)


def sweep(arrays: Sequence[Array], shape: tuple[int, ...]) -> Sweep:
    """Always has two axes or more, so that one kernel serves dense arrays and rows with gaps."""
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
    return Sweep([length for length, _ in axes], strides)


def as_rows(array: Array) -> tuple[int, int, int, int]:
    """A matrix, or a vector as one row: its address, row stride, rows and columns."""
    if len(array.shape) == 1:
        return array.address, 0, 1, array.shape[0]
    return array.address, array.strides[0], array.shape[0], array.shape[1]


def around_axis(array: Array, axis: int) -> tuple[int, int, int]:
    """The number of elements before, along and after an axis."""
    return math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :])


def blas_layout(matrix: Array) -> tuple[bool, int]:
    """Whether a matrix is stored transposed, and the distance between its stored rows."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    if column_stride == 1:
        return False, max(row_stride, columns, 1)
    return True, max(column_stride, rows, 1)


class Product(NamedTuple):
    """output = a @ b, or output += a @ b, on matrices."""

    a: Array
    b: Array
    output: Array
    accumulate: bool = False


def products(op: Matmul | AddMatmul, call: Call) -> Iterator[Product]:
    """The matrix products that make up a matmul node."""
    (a, b), (output,) = call.inputs[-2:], call.outputs
    if len(output.shape) > 2:
        for i in range(output.shape[0]):
            yield from products(op, Call([a.select(i), b.select(i)], [output.select(i)], []))
        return
    a, b = (x.permute((1, 0)) if turn else x for x, turn in zip((a, b), op.transposed, strict=True))
    yield Product(a, b, output, accumulate=op.in_place)


class Dequantise(NamedTuple):
    matrix: nf4.Stored[Array]
    target: Array  # dense


class CodeProduct(NamedTuple):
    """output += x @ W', straight from W's codes. Its rows are whole blocks."""

    matrix: nf4.Stored[Array]
    x: Array
    output: Array


def nf4_scratch(node: Node) -> list[Spec]:
    op = cast(nf4.Nf4Linear, node.op)
    return [Spec((sum(op.rows), op.columns), node.inputs[0].dtype)]


def nf4_work(
    op: nf4.Nf4Linear, call: Call, few_rows: int
) -> Iterator[Dequantise | Product | CodeProduct]:
    """Dequantising costs a pass over the whole weight, which `few_rows` do not repay."""
    (_, x, *stored), (output,), (weight, *_) = call
    matrices = nf4.matrices(stored)
    if x.shape[0] <= few_rows and not op.backward and op.columns % nf4.BLOCK == 0:
        yield from map(CodeProduct, matrices, repeat(x), output.split(1, op.rows))
    else:
        yield from map(Dequantise, matrices, weight.split(0, op.rows))
        yield Product(x, weight if op.backward else weight.permute((1, 0)), output, accumulate=True)


class SoftmaxRows(NamedTuple):
    """Fill `log_probs` and `likeliest`. With `slope`, turn `logits` into the former's gradient."""

    logits: Array
    labels: Array
    log_probs: Array
    likeliest: Array
    slope: bool
    cap: float


def head_scratch(node: Node, rows: int, dtype: DType) -> list[Spec]:
    """The logits of so many rows, and room for the results that HeadGradient has no use for."""
    vectors = [Spec((rows,), kind) for kind in (dtypes.float32, dtypes.int32)]
    return [Spec((rows, node.inputs[1].shape[0]), dtype), *vectors]


def head_chunks(op: HeadOp, call: Call) -> Iterator[Product | SoftmaxRows]:
    """The work of a head's op, as many rows at a time as its scratch has room for."""
    (hidden, head, labels, *pulls), outputs, (room, *spare) = call
    for start in range(0, hidden.shape[0], room.shape[0]):
        count = min(room.shape[0], hidden.shape[0] - start)
        rows, chosen = hidden.narrow(0, start, count), labels.narrow(0, start, count)
        logits = room.narrow(0, 0, count)
        yield Product(rows, head.permute((1, 0)), logits)
        if pulls:
            yield SoftmaxRows(logits, chosen, spare[0], spare[1], True, op.cap)
            pull = pulls[0].narrow(0, start, count)
            yield Product(logits.permute((1, 0)), pull, outputs[0], accumulate=start > 0)
        else:
            log_probs, likeliest, *slope = (x.narrow(0, start, count) for x in outputs)
            yield SoftmaxRows(logits, chosen, log_probs, likeliest, bool(slope), op.cap)
            yield from (Product(logits, head, x) for x in slope)
