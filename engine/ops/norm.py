"""RMS and layer normalization of a matrix's rows, fused with the preceding residual addition."""

import math
from collections.abc import Sequence

import numpy as np

from engine.graph.dtypes import promote, widened
from engine.graph.shapes import Spec, fixed, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.constants import constant
from engine.ops.elementwise import as_float, rounded, sqrt, wide
from engine.ops.public import public
from engine.ops.views import broadcast, zeros


class RmsOp(Op):
    """The base of the RMS norm's ops. A row is normalized in heads as wide as the gain (weight)."""

    eps: float
    offset: float  # added to the gain, as in Gemma

    def split_heads(self, x: Tensor, gain: Tensor) -> Tensor:
        (rows, width), size = x.shape, static(gain.shape[0])
        return wide(x).reshape(rows, static(width) // size, size)

    def normalize(self, x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """Return the heads scaled to a mean square of one, and their scales."""
        x = self.split_heads(x, gain)
        scale = 1 / sqrt((x * x).mean(-1, keepdim=True) + self.eps)
        return x * scale, scale

    def multiplier(self, gain: Tensor) -> Tensor:
        return wide(gain) + self.offset


class RmsNorm(RmsOp):
    """The RMS norm of x; or, with `delta`, both the norm of x + delta and that sum."""

    def infer(self, x: Tensor, gain: Tensor, delta: Tensor | None = None) -> Sequence[Spec]:
        require((x.ndim, gain.ndim, gain.dtype) == (2, 1, x.dtype), "expected rows and their gain")
        require(static(x.shape[1]) % static(gain.shape[0]) == 0, "expected whole heads")
        require(delta is None or delta.spec == x.spec, "the residual and its delta differ")
        return [x.spec] * (1 if delta is None else 2)

    def gradient(self, node: Node, grad: Tensor | None, dsum: Tensor | None = None) -> Gradients:
        x, gain, *delta = node.inputs
        if grad is None:
            return [dsum, None, dsum]
        total, backward = node.outputs[1] if delta else x, RmsNormBackward(self.eps, self.offset)
        (dx,) = backward(grad, total, gain, *([] if dsum is None else [dsum]))
        dgain = None
        if gain.requires_grad:
            dgain = self.split_heads(grad, gain) * self.normalize(total, gain)[0]
            dgain = dgain.sum(0).sum(0).to(gain.dtype)
        return [dx, dgain, dx][: len(node.inputs)]

    def shortcut(self, node: Node) -> tuple[Op, tuple[Tensor, ...]] | None:
        return (self, (node.outputs[1], node.inputs[1])) if len(node.outputs) == 2 else None

    def expand(self, x: Tensor, gain: Tensor, delta: Tensor | None = None) -> Sequence[Tensor]:
        total = x if delta is None else rounded(x + delta)
        output = (self.normalize(total, gain)[0] * self.multiplier(gain)).to(x.dtype)
        return [output.reshape(*x.shape), *([] if delta is None else [total])]


class RmsNormBackward(RmsOp):
    """The gradient of the norm's input, plus `dsum`, the gradient of the residual stream."""

    def expand(self, grad: Tensor, x: Tensor, gain: Tensor, *dsum: Tensor) -> Sequence[Tensor]:
        unit, scale = self.normalize(x, gain)
        grad = self.split_heads(grad, gain) * self.multiplier(gain)
        dx = (scale * (grad - unit * (grad * unit).mean(-1, keepdim=True))).reshape(*x.shape)
        return [(dx + dsum[0] if dsum else dx).to(x.dtype)]


def residual_rms_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the residual stream x + delta, and its RMS norm."""
    if delta is None:
        return x, RmsNorm(eps, offset)(x, gain)[0]
    output, total = RmsNorm(eps, offset)(x, gain, delta)
    return total, output


def unit_rms(x: Tensor, head_dim: int, eps: float, gain: float = 1.0) -> Tensor:
    """Return the RMS norm of each head, with a constant for a weight."""
    return RmsNorm(eps, gain)(x, zeros((head_dim,), x.dtype))[0]


def unit_length(x: Tensor) -> Tensor:
    """Return each row divided by its Euclidean length. A row of zeros stays as it is."""
    return x / sqrt((x * x).sum(-1, keepdim=True) + 1e-24)


def residual_layer_norm(
    x: Tensor, delta: Tensor | None, gain: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the residual stream x + delta, and its layer norm: the RMS norm of centered rows."""
    total = x if delta is None else x + delta
    exact = wide(total)
    (output,) = RmsNorm(eps, 0.0)(exact - exact.mean(-1, keepdim=True), gain.to(exact.dtype))
    return total, (output if bias is None else output + bias).to(x.dtype)


def _as_rows(x: Tensor, dims: int | Sequence[int], weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `x` as a matrix with a row for each normalized part, and the gain, in one dtype."""
    shape = tuple(dims) if isinstance(dims, Sequence) else (dims,)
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
    """Normalize the last axes by their RMS. On (..., heads, head size), this can be per head."""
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
    """Return the RMS norm of input + residual, and that sum, computed in one pass."""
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
