"""RMS normalisation of a matrix's rows, with the residual addition that precedes it."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.dtypes import widened
from engine.graph.shapes import Spec, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.elementwise import rounded, sqrt
from engine.ops.reduce import row_mean


def _normalise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The rows scaled to a mean square of one, and their scales."""
    x = x.to(widened(x.dtype))
    scale = 1 / sqrt(row_mean(x * x) + eps)
    return x * scale, scale


@dataclass(frozen=True)
class RmsNorm(Op):
    """Gives norm(x); or, with `delta`, norm(x + delta) and x + delta."""

    eps: float

    def infer(self, x: Tensor, gain: Tensor, delta: Tensor | None = None) -> Sequence[Spec]:
        require(x.ndim == 2 and gain.spec == (x.shape[1:], x.dtype), "expected a gain per column")
        require(delta is None or delta.spec == x.spec, "the residual and its change differ")
        return [x.spec] * (1 if delta is None else 2)

    def gradient(self, node: Node, grad: Tensor | None, carried: Tensor | None = None) -> Gradients:
        x, gain, *delta = node.inputs
        if grad is None:
            return [carried, None, carried]
        total = node.outputs[1] if delta else x
        (dx,) = RmsNormBackward(self.eps)(
            grad, total, gain, *([] if carried is None else [carried])
        )
        dgain = (grad * _normalise(total, self.eps)[0]).sum(0).to(gain.dtype)
        return [dx, dgain, dx][: len(node.inputs)]

    def shortcut(self, node: Node) -> tuple[Op, tuple[Tensor, ...]] | None:
        return (self, (node.outputs[1], node.inputs[1])) if len(node.outputs) == 2 else None

    def expand(self, x: Tensor, gain: Tensor, delta: Tensor | None = None) -> Sequence[Tensor]:
        total = x if delta is None else rounded(x + delta)
        output = (_normalise(total, self.eps)[0] * gain).to(x.dtype)
        return [output] if delta is None else [output, total]


@dataclass(frozen=True)
class RmsNormBackward(Op):
    """The gradient for the norm's input, plus the one `carried` down the residual stream."""

    eps: float

    def infer(self, grad: Tensor, *others: Tensor) -> Sequence[Spec]:
        return [grad.spec]

    def expand(
        self, grad: Tensor, x: Tensor, gain: Tensor, carried: Tensor | None = None
    ) -> Sequence[Tensor]:
        unit, scale = _normalise(x, self.eps)
        grad = grad.to(unit.dtype) * gain
        dx = scale * (grad - unit * row_mean(grad * unit))
        return [(dx if carried is None else dx + carried).to(x.dtype)]


def add_rms_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The residual stream x + delta, and its normalised form."""
    if delta is None:
        return x, RmsNorm(eps)(x, gain)[0]
    output, total = RmsNorm(eps)(x, gain, delta)
    return total, output
