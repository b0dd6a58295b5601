"""Mixtures of experts: feed-forward networks that route each token to a few of many MLPs."""

from abc import ABC

from engine.graph.dtypes import DType, widened
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig, MoEConfig
from engine.models.feed_forward import ACTIVATIONS, MLP, FeedForward
from engine.models.inputs import ModelInputs, RouterOutput
from engine.models.parts import linear_flops, make_linear, make_norm
from engine.nn.grouped_linear import GroupedLinear
from engine.nn.layer import Layer
from engine.nn.linear import FusedLinear
from engine.ops.activations import sigmoid, softmax
from engine.ops.constants import arange, constant
from engine.ops.elementwise import apply, clamp, wide
from engine.ops.norm import unit_rms
from engine.ops.routing import Routing
from engine.ops.views import broadcast, halves

ROWS_PER_EXPERT = 96  # on average, at which a matmul no longer waits for its weights
MAX_MICRO_TOKENS = 2048
SIGMOID_SUM_EPS = 1e-6


class Experts(Layer):
    """The gated MLPs that tokens are routed to."""

    def __init__(self, model: ModelConfig, config: MoEConfig, dtype: DType):
        self.config = config
        count, dim, inner = config.num_experts, model.hidden_size, config.intermediate_size
        self.gate_up_proj = GroupedLinear(dtype, "gate_up_proj", count, dim, 2 * inner, config.bias)
        self.down_proj = GroupedLinear(dtype, "down_proj", count, inner, dim, config.bias)

    def __call__(self, x: Tensor, routing: Routing, weights: Tensor, keys: Tensor | None) -> Tensor:
        """Return the sum of each token's experts' outputs, times their `weights`.

        Those scale the input of `down_proj`, so that its wider output need not be kept.
        """
        weights = routing.select(weights)
        ones = broadcast(constant(1, x.dtype), weights.shape)
        hidden = self._activation(self.gate_up_proj(routing.dispatch(x), routing, keys, ones))
        hidden = (hidden * weights).to(x.dtype)
        return routing.combine(self.down_proj(hidden, routing, keys, weights.to(x.dtype)))

    def _activation(self, gate_up: Tensor) -> Tensor:
        if not self.config.clamped_swiglu:
            return ACTIVATIONS[self.config.activation](*halves(gate_up))[0]
        alpha, limit = self.config.clamped_swiglu
        shape = gate_up.shape[0], self.config.intermediate_size
        gate, up = halves(gate_up.reshape(*shape, 2))
        gate, up = clamp(gate, max=limit), clamp(up, -limit, limit)
        return ((up + 1) * gate * sigmoid(alpha * gate)).reshape(shape)


class MoE(FeedForward, ABC):
    """The base of the mixtures, which differ in their routers and in what runs beside those."""

    def __init__(self, model: ModelConfig, config: MoEConfig, dtype: DType):
        self.config, self.experts = config, Experts(model, config, dtype)
        efficient = ROWS_PER_EXPERT * config.num_experts // config.top_k
        self.micro_tokens = min(efficient, MAX_MICRO_TOKENS)

    @property
    def flops_per_token(self) -> int:
        idle = 1 - self.config.top_k / self.config.num_experts
        return round(linear_flops(self) - idle * linear_flops(self.experts))

    def route(
        self, logits: Tensor, inputs: ModelInputs, choice_bias: Tensor | None = None
    ) -> tuple[Routing, Tensor]:
        """Choose each token's experts, and return that with their weights, in the logits' shape."""
        config, logits = self.config, wide(logits)
        scores = softmax(logits, -1) if config.scoring == "softmax" else sigmoid(logits)
        preferences = logits if choice_bias is None else scores + choice_bias
        if config.hash_routing:
            hashes = apply("noise", inputs.ids[:, None], arange(config.num_experts), 0)
            preferences = hashes.to(logits.dtype)
        routing, weights = Routing.of(preferences, config.top_k), scores * config.scale
        if inputs.router_outputs is not None:
            inputs.router_outputs.append(RouterOutput(scores, routing.mask))
        if not config.normalize:
            return routing, weights
        total = (scores * routing.mask).sum(-1, keepdim=True)
        return routing, weights / (total + SIGMOID_SUM_EPS * (config.scoring == "sigmoid"))


def _gate(model: ModelConfig, dtype: DType, bias: bool, **outputs: int) -> FusedLinear:
    layer = make_linear(model, dtype, model.hidden_size, bias, "", **outputs)
    layer.is_gate, layer.is_router = True, "shared_expert_gate" not in outputs
    return layer


class SparseMoE(MoE):
    """A router and its experts, perhaps with a shared expert that every token passes."""

    own_buffers = ("expert_bias",)

    def __init__(self, model: ModelConfig, config: MoEConfig, dtype: DType):
        super().__init__(model, config, dtype)
        self.gate = _gate(model, dtype, config.bias, gate=config.num_experts)
        if config.choice_bias:
            self.expert_bias = Tensor((config.num_experts,), widened(dtype))
        if config.shared_expert:
            self.shared_expert = MLP(model, config.shared_expert, dtype)
            self.shared_expert_gate = _gate(model, dtype, False, shared_expert_gate=1)

    def __call__(self, x: Tensor, residual: Tensor, inputs: ModelInputs) -> Tensor:
        keys, bias = inputs.dropout_keys, self.expert_bias if self.config.choice_bias else None
        output = self.experts(x, *self.route(self.gate(x, keys)[0], inputs, bias), keys)
        if not self.config.shared_expert:
            return output
        (gate,) = self.shared_expert_gate(x, keys)
        return output + sigmoid(gate) * self.shared_expert(x, residual, inputs)


class NormedRouter(Layer):
    """Gemma 4's router, which has a norm of its own and a learned scale for each expert."""

    def __init__(self, model: ModelConfig, config: MoEConfig, dtype: DType):
        self.eps = model.norm_eps
        self.scale = Tensor((model.hidden_size,), dtype)
        self.per_expert_scale = Tensor((config.num_experts,), dtype)
        self.proj = _gate(model, dtype, False, proj=config.num_experts)

    def __call__(self, residual: Tensor, dropout_keys: Tensor | None) -> Tensor:
        dim = static(residual.shape[1])
        return self.proj(unit_rms(residual, dim, self.eps, dim**-0.5) * self.scale, dropout_keys)[0]


class ParallelMoE(MoE):
    """Gemma 4's experts beside its dense MLP. They read the residual stream through own norms."""

    def __init__(self, model: ModelConfig, config: MoEConfig, dtype: DType):
        assert config.parallel_mlp is not None
        super().__init__(model, config, dtype)
        self.mlp = MLP(model, config.parallel_mlp, dtype)
        self.router = NormedRouter(model, config, dtype)
        self.post_feedforward_layernorm_1 = make_norm(model, dtype)
        self.pre_feedforward_layernorm_2 = make_norm(model, dtype)
        self.post_feedforward_layernorm_2 = make_norm(model, dtype)

    def __call__(self, x: Tensor, residual: Tensor, inputs: ModelInputs) -> Tensor:
        keys, normed = inputs.dropout_keys, self.pre_feedforward_layernorm_2(residual)
        routing, weights = self.route(self.router(residual, keys), inputs)
        sparse = self.experts(normed, routing, weights * self.router.per_expert_scale, keys)
        dense = self.post_feedforward_layernorm_1(self.mlp(x, residual, inputs))
        return dense + self.post_feedforward_layernorm_2(sparse)

    def prefix(self, attribute: str) -> str:
        return ""  # its parts are children of the decoder layer


def make_moe(model: ModelConfig, config: MoEConfig, dtype: DType) -> MoE:
    return (ParallelMoE if config.parallel_mlp else SparseMoE)(model, config, dtype)
