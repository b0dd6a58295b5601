"""The gated short convolution of LFM2."""

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig, ShortConvConfig
from engine.models.inputs import Context
from engine.models.mixers.base import TokenMixer
from engine.models.parts import make_linear
from engine.nn.conv import CausalConv1d


class ShortConv(TokenMixer):
    """A causal convolution over a few tokens, with a gate on its input and one on its output."""

    module_name = "conv"

    def __init__(self, model: ModelConfig, config: ShortConvConfig, dtype: DType):
        dim = model.hidden_size
        self.conv = CausalConv1d(dtype, dim, config.kernel_size, config.bias)
        self.in_proj = make_linear(model, dtype, dim, config.bias, "in_proj", b=dim, c=dim, u=dim)
        self.out_proj = make_linear(model, dtype, dim, config.bias, out_proj=dim)
        self.state_sizes = (self.conv.state_size,)

    @staticmethod
    def can_share_prefixes(config: ShortConvConfig) -> bool:
        return True

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        inputs = context.inputs
        (cache,) = inputs.cache.get(self, [None])
        b, c, u = self.in_proj(x, inputs.dropout_keys)
        return self.out_proj(c * self.conv(b * u, inputs.chunks, cache), inputs.dropout_keys)[0]
