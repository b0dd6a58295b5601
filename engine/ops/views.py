"""Ops that only rearrange. They run no kernel: the planner decides where their values lie."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.array import Array
from engine.graph.dtypes import DType, promote
from engine.graph.shapes import (
    Shape,
    Sizes,
    Spec,
    axis_of,
    broadcast_shapes,
    concrete,
    fixed,
    require,
    static,
    volume,
    with_dim,
)
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.constants import constant
from engine.ops.public import public


@dataclass(frozen=True)
class View(Op):
    """An op whose outputs are windows on its one input."""

    layout = Layout.ANY

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        raise NotImplementedError

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return 0


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    layout = Layout.DENSE

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(volume(x.shape) == volume(self.shape), f"its elements do not make {self.shape}")
        return [Spec(self.shape, x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [reshape(grad, node.inputs[0].shape)]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.reshape(concrete(self.shape, sizes))]


@dataclass(frozen=True)
class Permute(View):
    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(sorted(self.axes) == list(range(x.ndim)), "each axis must appear once")
        return [Spec(tuple(x.shape[axis] for axis in self.axes), x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [permute(grad, *map(self.axes.index, range(grad.ndim)))]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.permute(self.axes)]


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(broadcast_shapes(x.shape, self.shape) == self.shape, "the shape is too small")
        return [Spec(self.shape, x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [unbroadcast(grad, node.inputs[0].shape)]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.broadcast(concrete(self.shape, sizes))]


@dataclass(frozen=True)
class Split(View):
    axis: int
    lengths: tuple[int, ...]

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(sum(self.lengths) == x.shape[self.axis], "the lengths do not add up")
        return [Spec(with_dim(x.shape, self.axis, n), x.dtype) for n in self.lengths]

    def gradient(self, node: Node, *grads: Tensor | None) -> Gradients:
        parts = [
            zeros_like(part) if grad is None else grad
            for part, grad in zip(node.outputs, grads, strict=True)
        ]
        return [concatenate(parts, self.axis)]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return array.split(self.axis, self.lengths)


@dataclass(frozen=True)
class Concatenate(Op):
    """The reverse of a view: the parts' producers write straight into the whole."""

    axis: int

    layout = Layout.ANY

    def infer(self, *parts: Tensor) -> Sequence[Spec]:
        others = {Spec(with_dim(x.shape, self.axis, 1), x.dtype) for x in parts}
        require(len(others) == 1, "the parts differ on another axis")
        return [Spec(with_dim(parts[0].shape, self.axis, sum(self.lengths(parts))), parts[0].dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return split(grad, self.lengths(node.inputs), self.axis)

    def lengths(self, parts: Sequence[Tensor]) -> list[int]:
        return [static(x.shape[self.axis]) for x in parts]


def base(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or itself."""
    while (node := x.producer) and isinstance(node.op, View):
        (x,) = node.inputs
    return x


@public
def reshape(x: Tensor, shape: Shape) -> Tensor:
    """One dimension may be -1, for whatever is left."""
    shape = tuple([n if isinstance(n, str) else operator.index(n) for n in shape])
    if unknown := [axis for axis, n in enumerate(shape) if isinstance(n, int) and n < 0]:
        known = -math.prod(fixed(shape))
        require(len(unknown) == 1 and -1 in shape and known > 0, f"{shape} is not a shape")
        shape = with_dim(shape, unknown[0], math.prod(fixed(x.shape)) // known)
    return x if shape == x.shape else Reshape(shape)(x)[0]


@public
def flatten(x: Tensor, start_dim: int, end_dim: int) -> Tensor:
    start, stop = axis_of(start_dim, x.ndim), axis_of(end_dim, x.ndim) + 1
    require(start < stop, "start_dim comes after end_dim")
    return reshape(x, (*x.shape[:start], math.prod(fixed(x.shape[start:stop])), *x.shape[stop:]))


@public
def permute(x: Tensor, *dims: int) -> Tensor:
    axes = tuple([axis_of(dim, x.ndim) for dim in dims])
    return x if axes == tuple(range(x.ndim)) else Permute(axes)(x)[0]


@public
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return permute(x, *({a: b, b: a}.get(axis, axis) for axis in range(x.ndim)))


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if shape == x.shape else Broadcast(shape)(x)[0]


def zeros(shape: Shape, dtype: DType) -> Tensor:
    return broadcast(constant(0, dtype), shape)


def zeros_like(x: Tensor) -> Tensor:
    return zeros(*x.spec)


def unbroadcast(grad: Tensor, shape: Shape) -> Tensor:
    """Sum a gradient over the axes along which a value of `shape` was repeated."""
    for axis, dim in enumerate((1,) * (grad.ndim - len(shape)) + shape):
        if dim != grad.shape[axis]:
            grad = grad.sum(axis, keepdim=True)
    return reshape(grad, shape)


def split(x: Tensor, lengths: Sequence[int], axis: int = -1) -> tuple[Tensor, ...]:
    return (x,) if len(lengths) == 1 else Split(axis % x.ndim, tuple(lengths))(x)


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    before, after = [[n] if n else [] for n in (start, static(x.shape[axis]) - start - length)]
    return split(x, [*before, length, *after], axis)[len(before)]


def halves(x: Tensor) -> tuple[Tensor, ...]:
    require(x.ndim > 0 and static(x.shape[-1]) % 2 == 0, "the last axis must have an even length")
    return split(x, [static(x.shape[-1]) // 2] * 2)


@public
def concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    ranks = {x.ndim for x in tensors}
    require(len(ranks) == 1 and 0 not in ranks, "expected tensors with the same number of axes")
    axis, dtype = axis_of(dim, ranks.pop()), promote(*(x.dtype for x in tensors))
    return (
        tensors[0] if len(tensors) == 1 else Concatenate(axis)(*(x.to(dtype) for x in tensors))[0]
    )
