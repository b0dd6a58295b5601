"""Ops that only rearrange elements. They run no kernel: the planner places their values."""

import math
import operator
from collections.abc import Sequence

from engine.graph import shapes
from engine.graph.array import Array
from engine.graph.dtypes import DType, promote
from engine.graph.shapes import Shape, Sizes, Spec, normalize_axis, require, static, with_dim
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.constants import constant
from engine.ops.public import public


class View(Op):
    """An op whose outputs are views of its one input."""

    layout = Layout.ANY

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        raise NotImplementedError

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return 0


class Reshape(View):
    """A view of a dense tensor in another shape."""

    shape: Shape

    layout = Layout.DENSE

    def infer(self, x: Tensor) -> Sequence[Spec]:
        fits = shapes.volume(x.shape) == shapes.volume(self.shape)
        require(fits, f"cannot reshape to {self.shape}")
        return [Spec(self.shape, x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [reshape(grad, node.inputs[0].shape)]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.reshape(shapes.concrete(self.shape, sizes))]


class Permute(View):
    """A view with the axes reordered."""

    axes: tuple[int, ...]

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(sorted(self.axes) == list(range(x.ndim)), "each axis must appear once")
        return [Spec(tuple(x.shape[axis] for axis in self.axes), x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [permute(grad, *map(self.axes.index, range(grad.ndim)))]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.permute(self.axes)]


class Broadcast(View):
    """A view that repeats a tensor along new axes and those of length one."""

    shape: Shape

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(shapes.broadcasts_to(x.shape, self.shape), f"cannot broadcast to {self.shape}")
        return [Spec(self.shape, x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [unbroadcast(grad, node.inputs[0].shape)]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return [array.broadcast(shapes.concrete(self.shape, sizes))]


class Split(View):
    """Views of consecutive parts of a tensor along one axis."""

    axis: int
    lengths: tuple[int, ...]

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(sum(self.lengths) == x.shape[self.axis], "the lengths do not add up")
        return [Spec(with_dim(x.shape, self.axis, n), x.dtype) for n in self.lengths]

    def gradient(self, node: Node, *grads: Tensor | None) -> Gradients:
        pairs = zip(node.outputs, grads, strict=True)
        parts = [zeros_like(part) if grad is None else grad for part, grad in pairs]
        return [concatenate(parts, self.axis)]

    def view(self, array: Array, sizes: Sizes) -> Sequence[Array]:
        return array.split(self.axis, self.lengths)


class Concatenate(Op):
    """A concatenation without a copy: the parts' producers write straight into the result."""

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
    """Return the tensor that `x` is a view of, or `x` itself if it is not a view."""
    while (node := x.producer) and isinstance(node.op, View):
        (x,) = node.inputs
    return x


@public
def reshape(x: Tensor, shape: Shape) -> Tensor:
    """Return `x` in another shape. One dimension may be -1, to be inferred from the others."""
    shape = tuple([n if isinstance(n, str) else operator.index(n) for n in shape])
    if unknown := [axis for axis, n in enumerate(shape) if isinstance(n, int) and n < 0]:
        known = -math.prod(shapes.fixed(shape))
        require(len(unknown) == 1 and -1 in shape and known > 0, f"{shape} is not a shape")
        shape = with_dim(shape, unknown[0], math.prod(shapes.fixed(x.shape)) // known)
    return x if shape == x.shape else Reshape(shape)(x)[0]


@public
def flatten(x: Tensor, start_dim: int, end_dim: int) -> Tensor:
    start, stop = normalize_axis(start_dim, x.ndim), normalize_axis(end_dim, x.ndim) + 1
    require(start < stop, "start_dim comes after end_dim")
    length = math.prod(shapes.fixed(x.shape[start:stop]))
    return reshape(x, (*x.shape[:start], length, *x.shape[stop:]))


@public
def permute(x: Tensor, *dims: int) -> Tensor:
    axes = tuple([normalize_axis(dim, x.ndim) for dim in dims])
    return x if axes == tuple(range(x.ndim)) else Permute(axes)(x)[0]


@public
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = normalize_axis(dim0, x.ndim), normalize_axis(dim1, x.ndim)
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
    axis, dtype = normalize_axis(dim, ranks.pop()), promote(*(x.dtype for x in tensors))
    parts = [x.to(dtype) for x in tensors]
    return parts[0] if len(parts) == 1 else Concatenate(axis)(*parts)[0]
