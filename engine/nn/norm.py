"""Normalization layers, each fused with the residual addition before it."""

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.nn.layer import Layer
from engine.ops.norm import residual_layer_norm, residual_rms_norm


class Norm(Layer):
    """The base class of norms. By itself it is the identity, for a norm that a model lacks."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_norm(x, None)[1]

    def add_norm(self, residual: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `hidden` to the residual stream, and return the sum and its normalized form."""
        total = residual if hidden is None else residual + hidden
        return total, total


class RMSNorm(Norm):
    """An RMS norm whose gain is weight + offset. If narrower than its input, it acts per head."""

    def __init__(self, dtype: DType, dim: int, eps: float, offset: float = 0.0):
        self.weight = Tensor((dim,), dtype)
        self.eps, self.offset = eps, offset

    def add_norm(self, residual: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        return residual_rms_norm(residual, hidden, self.weight, self.eps, self.offset)


class LayerNorm(RMSNorm):
    """A norm that also subtracts the mean and may add a bias."""

    def __init__(self, dtype: DType, dim: int, eps: float, bias: bool):
        super().__init__(dtype, dim, eps)
        self.bias = Tensor((dim,), dtype) if bias else None

    def add_norm(self, residual: Tensor, hidden: Tensor | None) -> tuple[Tensor, Tensor]:
        return residual_layer_norm(residual, hidden, self.weight, self.bias, self.eps)
