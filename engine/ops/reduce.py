"""Sums and maxima along axes."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from engine.graph import dtypes
from engine.graph.shapes import Spec, normalize_axis, require, static, with_dim
from engine.graph.tensor import Dims, Gradients, Layout, Node, Op, Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import as_float, detach, exp, log, where, wide
from engine.ops.public import public
from engine.ops.views import broadcast

EXACT_IN_FLOAT32 = 1 << 24


class Reduce(Op):
    """A sum or maximum along one axis, which is kept with length one."""

    function: Literal["sum", "max"]
    axis: int

    layout = Layout.DENSE

    @property
    def kind(self) -> str:
        return self.function

    @property
    def attributes(self) -> dict[str, int]:
        return {"axis": self.axis}

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(x.dtype in (*dtypes.FLOATS, dtypes.int64), "expected floats or int64")
        require(self.function == "sum" or x.shape[self.axis] != 0, "the axis is empty")
        return [Spec(with_dim(x.shape, self.axis, 1), x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        (x,), (result,) = node.inputs, node.outputs
        if self.function == "sum":
            return [broadcast(grad, x.shape)]
        ties = (x == result).to(x.dtype)
        return [ties * (grad / ties.sum(self.axis, keepdim=True))]


def _axes(x: Tensor, dim: Dims) -> list[int]:
    if dim is None:
        return list(range(x.ndim))
    axes = [normalize_axis(int(n), x.ndim) for n in np.atleast_1d(dim)]
    require(0 < len(axes) == len(set(axes)), "expected one axis or more, each once")
    return sorted(axes) if x.ndim else []


def _reduced(function: Literal["sum", "max"], x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes, dtype = _axes(x, dim), x.dtype if x.dtype in dtypes.FLOATS else dtypes.int64
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    x = x.to(dtypes.widened(dtype) if len(axes) > 1 else dtype)  # so that it is rounded once
    for axis in reversed(axes):
        (x,) = Reduce(function, axis)(x)
    return (x if keepdim else x.reshape(kept)).to(dtype)


@public
def sum_(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced("sum", x, dim, keepdim)


@public
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    x, count = as_float(x), math.prod(static(x.shape[axis]) for axis in _axes(x, dim))
    return (sum_(wide(x), dim, keepdim) / count).to(x.dtype)


@public
def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduced("max", x, dim, keepdim).to(x.dtype)


@public
def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    if x.dtype in dtypes.FLOATS:
        return -amax(-x, dim, keepdim)
    return (-1 - amax(-1 - x, dim, keepdim)).to(x.dtype)  # the least integer has no negative


@public
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None or not x.ndim:
        return argmax(x.flatten(), dim or 0).reshape([1] * x.ndim * keepdim)
    return first_largest(x, normalize_axis(dim, x.ndim), keepdim).to(dtypes.int64)


def first_largest(x: Tensor, axis: int, keepdim: bool) -> Tensor:
    """Return the first argmax, in the cheapest dtype that holds it. NaN counts as the largest."""
    length = static(x.shape[axis])
    positions = arange(length).reshape(length, *[1] * (x.ndim - axis - 1))
    positions = positions.to(dtypes.float32 if length <= EXACT_IN_FLOAT32 else dtypes.int64)
    is_largest = (x == amax(x, axis, keepdim=True)) | (x != x)
    return amin(where(is_largest, positions, length), axis, keepdim)


def subtract_max(x: Tensor, dim: Dims) -> tuple[Tensor, Tensor]:
    """Return x - max, whose exponentials cannot overflow, and the max, which is detached."""
    if any(x.shape[axis] == 0 for axis in _axes(x, dim)):
        return x, sum_(x, dim, keepdim=True)
    largest = detach(amax(x, dim, keepdim=True))
    largest = where(abs(largest) < math.inf, largest, 0)
    return x - largest, largest


@public
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    shifted, largest = subtract_max(wide(input), dim)
    total = sum_(exp(shifted), dim, keepdim)
    return (log(total) + largest.reshape(total.shape)).to(as_float(input).dtype)
