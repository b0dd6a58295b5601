"""Normalising a matrix's rows, with the residual addition that precedes it."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.dtypes import widened
from engine.graph.shapes import Spec, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.elementwise import rounded, sqrt
from engine.ops.reduce import row_mean


@dataclass(frozen=True)
class RmsOp(Op):
    """A row is normalised in heads as wide as the gain, and then multiplied by gain + offset."""

    eps: float
    offset: float

    def by_head(self, x: Tensor, gain: Tensor) -> Tensor:
        (rows, width), size = x.shape, static(gain.shape[0])
        return x.to(widened(x.dtype)).reshape(rows, static(width) // size, size)

    def normalised(self, x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """The heads scaled to a mean square of one, and their scales."""
        x = self.by_head(x, gain)
        scale = 1 / sqrt(row_mean(x * x) + self.eps)
        return x * scale, scale

    def factors(self, gain: Tensor) -> Tensor:
        return gain.to(widened(gain.dtype)) + self.offset


@dataclass(frozen=True)
class RmsNorm(RmsOp):
    """Gives norm(x); or, with `delta`, norm(x + delta) and x + delta."""

    def infer(self, x: Tensor, gain: Tensor, delta: Tensor | None = None) -> Sequence[Spec]:
        require((x.ndim, gain.ndim, gain.dtype) == (2, 1, x.dtype), "expected rows and their gain")
        require(static(x.shape[1]) % static(gain.shape[0]) == 0, "expected whole heads")
        require(delta is None or delta.spec == x.spec, "the residual and its change differ")
        return [x.spec] * (1 if delta is None else 2)

    def gradient(self, node: Node, grad: Tensor | None, carried: Tensor | None = None) -> Gradients:
        x, gain, *delta = node.inputs
        if grad is None:
            return [carried, None, carried]
        total, backward = node.outputs[1] if delta else x, RmsNormBackward(self.eps, self.offset)
        (dx,) = backward(grad, total, gain, *([] if carried is None else [carried]))
        dgain = None
        if gain.requires_grad:
            dgain = self.by_head(grad, gain) * self.normalised(total, gain)[0]
            dgain = dgain.sum(0).sum(0).to(gain.dtype)
        return [dx, dgain, dx][: len(node.inputs)]

    def shortcut(self, node: Node) -> tuple[Op, tuple[Tensor, ...]] | None:
        return (self, (node.outputs[1], node.inputs[1])) if len(node.outputs) == 2 else None

    def expand(self, x: Tensor, gain: Tensor, delta: Tensor | None = None) -> Sequence[Tensor]:
        total = x if delta is None else rounded(x + delta)
        output = (self.normalised(total, gain)[0] * self.factors(gain)).to(x.dtype)
        return [output.reshape(*x.shape), *([] if delta is None else [total])]


@dataclass(frozen=True)
class RmsNormBackward(RmsOp):
    """The gradient for the norm's input, plus the one `carried` down the residual stream."""

    def infer(self, grad: Tensor, *others: Tensor) -> Sequence[Spec]:
        return [grad.spec]

    def expand(
        self, grad: Tensor, x: Tensor, gain: Tensor, carried: Tensor | None = None
    ) -> Sequence[Tensor]:
        unit, scale = self.normalised(x, gain)
        grad = self.by_head(grad, gain) * self.factors(gain)
        dx = (scale * (grad - unit * row_mean(grad * unit))).reshape(*x.shape)
        return [(dx if carried is None else dx + carried).to(x.dtype)]


def add_rms_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The residual stream x + delta, and its normalised form."""
    if delta is None:
        return x, RmsNorm(eps, offset)(x, gain)[0]
    output, total = RmsNorm(eps, offset)(x, gain, delta)
    return total, output


def add_layer_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """The same for LayerNorm, which is the RMS norm of rows less their means."""
    total = x if delta is None else x + delta
    wide = total.to(widened(x.dtype))
    (output,) = RmsNorm(eps, 0.0)(wide - row_mean(wide), gain.to(wide.dtype))
    return total, (output + bias).to(x.dtype)
