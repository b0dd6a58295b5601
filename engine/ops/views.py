"""Ops that only rearrange. They run no kernel: the planner decides where their values lie."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import (
    Shape,
    Sizes,
    Spec,
    broadcast_shapes,
    concrete,
    require,
    static,
    volume,
    with_dim,
)
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.constants import constant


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
        require(volume(x.shape) == volume(self.shape), "the number of elements differs")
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
        require(len(others) == 1, "the parts differ in type or on another axis")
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


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return x if shape == x.shape else Reshape(shape)(x)[0]


def permute(x: Tensor, *axes: int) -> Tensor:
    return x if axes == tuple(range(x.ndim)) else Permute(axes)(x)[0]


def transpose(x: Tensor) -> Tensor:
    return permute(x, *range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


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


def halves(x: Tensor) -> tuple[Tensor, ...]:
    return split(x, [static(x.shape[-1]) // 2] * 2)


def concatenate(parts: Sequence[Tensor], axis: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else Concatenate(axis % parts[0].ndim)(*parts)[0]
