"""Normalising a matrix's rows, with the residual addition that precedes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.graph.dtypes import promote, widened
from engine.graph.shapes import Spec, fixed, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.constants import constant
from engine.ops.elementwise import as_float, rounded, sqrt, wide
from engine.ops.public import public
from engine.ops.views import broadcast


@dataclass(frozen=True)
class RmsOp(Op):
    """A row is normalised in heads as wide as the gain, and then multiplied by gain + offset."""

    eps: float
    offset: float

    def by_head(self, x: Tensor, gain: Tensor) -> Tensor:
        (rows, width), size = x.shape, static(gain.shape[0])
        return wide(x).reshape(rows, static(width) // size, size)

    def normalised(self, x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """The heads scaled to a mean square of one, and their scales."""
        x = self.by_head(x, gain)
        scale = 1 / sqrt((x * x).mean(-1, keepdim=True) + self.eps)
        return x * scale, scale

    def factors(self, gain: Tensor) -> Tensor:
        return wide(gain) + self.offset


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
        dx = (scale * (grad - unit * (grad * unit).mean(-1, keepdim=True))).reshape(*x.shape)
        return [(dx if carried is None else dx + carried).to(x.dtype)]


def residual_rms_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The residual stream x + delta, and its normalised form."""
    if delta is None:
        return x, RmsNorm(eps, offset)(x, gain)[0]
    output, total = RmsNorm(eps, offset)(x, gain, delta)
    return total, output


def residual_layer_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The same for LayerNorm, which is the RMS norm of rows less their means."""
    total = x if delta is None else x + delta
    exact = wide(total)
    (output,) = RmsNorm(eps, 0.0)(exact - exact.mean(-1, keepdim=True), gain.to(exact.dtype))
    return total, (output if bias is None else output + bias).to(x.dtype)


def _as_rows(
    x: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A matrix with a row for each part that is normalised, and its gain, in one type."""
    shape = (
        tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    )
    require(x.shape[-len(shape) :] == shape and all(shape), f"its last axes must be {shape}")
    require(weight is None or weight.shape == shape, f"the weight's shape must be {shape}")
    x, width = as_float(x), math.prod(shape)
    gain = broadcast(constant(1, x.dtype), (width,)) if weight is None else weight.reshape(width)
    dtype = promote(x.dtype, gain.dtype)
    return x.to(dtype).reshape(math.prod(fixed(x.shape)) // width, width), gain.to(dtype)


def _eps(eps: float | None, x: Tensor) -> float:
    return float(np.finfo(widened(x.dtype)).eps if eps is None else eps)


@public
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """On (..., heads, head size) with that size as `normalized_shape`, it is each head's norm."""
    x, gain = _as_rows(input, normalized_shape, weight)
    return residual_rms_norm(x, None, gain, _eps(eps, x))[1].reshape(input.shape)


@public
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The RMS norm of input + residual, and that sum, in one pass."""
    require(input.spec == residual.spec, "the input and the residual differ")
    x, gain = _as_rows(input, normalized_shape, weight)
    total, output = residual_rms_norm(x, residual.to(x.dtype).reshape(x.shape), gain, _eps(eps, x))
    return output.reshape(input.shape), total.reshape(input.shape)


@public
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x, gain = _as_rows(input, normalized_shape, weight)
    if bias is not None:
        require(list(bias.shape) == np.ravel(normalized_shape).tolist(), "the bias does not fit")
        bias = bias.flatten()
    return residual_layer_norm(x, None, gain, bias, float(eps))[1].reshape(input.shape)
