"""Sums and maxima along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from engine.graph import dtypes
from engine.graph.shapes import Spec, require, static, with_dim
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.elementwise import equal, exp, log
from engine.ops.views import broadcast


@dataclass(frozen=True)
class Reduce(Op):
    """Leaves `axis` with length one."""

    function: Literal["sum", "max"]
    axis: int

    layout = Layout.DENSE

    @property
    def kind(self) -> str:
        return self.function

    def infer(self, x: Tensor) -> Sequence[Spec]:
        require(x.dtype in dtypes.FLOATS, "only floats are reduced")
        return [Spec(with_dim(x.shape, self.axis, 1), x.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        (x,), (result,) = node.inputs, node.outputs
        if self.function == "sum":
            return [broadcast(grad, x.shape)]
        ties = equal(x, result).to(x.dtype)
        return [ties * (grad / ties.sum(self.axis, keepdim=True))]


def total(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    require(dim is None or -x.ndim <= dim < x.ndim, f"{x} has no axis {dim}")
    axes = range(x.ndim) if dim is None else [dim % x.ndim]
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    for axis in reversed(axes):
        (x,) = Reduce("sum", axis)(x)
    return x if keepdim else x.reshape(*kept)


def row_max(x: Tensor) -> Tensor:
    return Reduce("max", x.ndim - 1)(x)[0]


def row_mean(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True) / static(x.shape[-1])


def row_logsumexp(x: Tensor) -> Tensor:
    top = row_max(x)
    return top + log(exp(x - top).sum(-1, keepdim=True))
