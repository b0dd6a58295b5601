"""Norms and linear layers, in the form that a model's config gives them."""

from engine.graph.dtypes import DType
from engine.models.config import ModelConfig
from engine.nn.layer import Layer
from engine.nn.linear import FusedLinear, linears
from engine.nn.norm import LayerNorm, RMSNorm


def make_norm(config: ModelConfig, dtype: DType, dim: int | None = None) -> RMSNorm:
    if config.norm.startswith("layer"):
        return LayerNorm(dtype, config.hidden_size, config.norm_eps, bias=config.norm == "layer")
    offset = float(config.norm == "rms plus one")
    return RMSNorm(dtype, dim or config.hidden_size, config.norm_eps, offset)


def make_linear(
    config: ModelConfig, dtype: DType, in_dim: int, bias: bool, fused: str = "", **outputs: int
) -> FusedLinear:
    """Return linear layers with one input. A checkpoint may have them as one weight, `fused`."""
    parts = {fused: sum(outputs.values())} if fused else outputs
    named = {config.hf_name(name): rows for name, rows in parts.items()}
    return FusedLinear(dtype, in_dim, named, bias, config.transposed, tuple(outputs.values()))


def linear_flops(module: Layer) -> int:
    """Return the FLOPs of all the linear layers in a module, for one token."""
    return sum(2 * x.in_features * sum(x.parts.values()) for _, x in linears(module))
