"""Gated DeltaNet, the linear attention of Qwen3.5."""

from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import DeltaNetConfig, ModelConfig
from engine.models.inputs import Context
from engine.models.mixers.base import TokenMixer
from engine.models.parts import make_linear
from engine.nn.conv import CausalConv1d
from engine.nn.norm import RMSNorm
from engine.ops.activations import Swiglu, sigmoid, softplus, swiglu
from engine.ops.delta_rule import DeltaRule, gated_delta_rule
from engine.ops.elementwise import exp, wide
from engine.ops.norm import unit_rms
from engine.ops.views import split

L2_EPS = 1e-6  # added to a head's sum of squares


class GatedDeltaNet(TokenMixer):
    """A short convolution and then the gated delta rule, whose output is normalized and gated."""

    module_name = "linear_attn"

    def __init__(self, model: ModelConfig, config: DeltaNetConfig, dtype: DType):
        self.config, dim, heads = config, model.hidden_size, config.num_value_heads
        keys, values = config.num_key_heads * config.key_head_dim, heads * config.value_head_dim
        self.qkv_dims = (keys, keys, values)
        self.dt_bias = Tensor((heads,), dtypes.float32)
        self.A_log = Tensor((heads,), dtypes.float32)
        self.conv1d = CausalConv1d(dtype, sum(self.qkv_dims), config.kernel_size)
        self.norm = RMSNorm(dtype, config.value_head_dim, model.norm_eps)  # never 1 + w
        self.in_proj_qkv = make_linear(model, dtype, dim, False, in_proj_qkv=sum(self.qkv_dims))
        gates = {"in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        self.in_proj_gates = make_linear(model, dtype, dim, False, "", **gates)
        self.out_proj = make_linear(model, dtype, values, False, out_proj=dim)
        self.state_sizes = (self.conv1d.state_size, values * config.key_head_dim)

    @property
    def flops_per_token(self) -> int:
        return super().flops_per_token + 2 * DeltaRule.num_matmuls * self.state_sizes[1]

    @staticmethod
    def can_share_prefixes(config: DeltaNetConfig) -> bool:
        return True

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        inputs, size = context.inputs, self.config.key_head_dim
        conv_cache, cache = inputs.cache.get(self, [None, None])
        (qkv,) = self.in_proj_qkv(x, inputs.dropout_keys)
        (qkv,) = Swiglu()(self.conv1d(qkv, inputs.chunks, conv_cache))
        q, k, v = split(qkv, self.qkv_dims)
        # Each head gets a length of 1, and a query is also scaled as in attention.
        q, k = (unit_rms(x, size, L2_EPS / size, size**power) for x, power in ((q, -1), (k, -0.5)))
        z, b, a = self.in_proj_gates(x, inputs.dropout_keys)
        g, beta = -exp(self.A_log) * softplus(a + self.dt_bias), sigmoid(wide(b))
        output, states = gated_delta_rule(q, k, v, g, beta, inputs.chunks, cache, key_dim=size)
        if cache is not None:
            cache.assign(states)
        return self.out_proj(swiglu(z, self.norm(output)), inputs.dropout_keys)[0]
