"""A decoder-only transformer over packed sequences. Activations are (tokens, width)."""

from collections.abc import Callable
from typing import NamedTuple

from engine.graph import dtypes, tape
from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import DecoderConfig
from engine.nn.layers import Projections, ResidualNorm, TokenTable, projections
from engine.nn.module import Module, Slot
from engine.ops.activations import swiglu
from engine.ops.attention import attention
from engine.ops.rope import rope, rotation


class Tokens(NamedTuple):
    ids: Tensor
    positions: Tensor
    spans: Tensor  # see `engine.ops.attention`
    longest: int
    dropout_keys: Tensor | None = None  # one for each token, when training
    # From a layer's number and new keys and values, all that it may attend to: a KV cache.
    recall: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] = lambda layer, k, v: (k, v)


Angles = tuple[Tensor, Tensor]


class SelfAttention(Module):
    def __init__(self, config: DecoderConfig, dtype: DType, layer: int):
        self.layer, self.head_size = layer, config.head_size
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self.qkv = Projections(dtype, config.width, q_proj=queries, k_proj=keys, v_proj=keys)
        self.out = Projections(dtype, queries, o_proj=config.width)

    def __call__(self, x: Tensor, tokens: Tokens, angles: Angles) -> Tensor:
        q, k, v = self.qkv(x, tokens.dropout_keys)
        q, k = rope(q, *angles), rope(k, *angles)
        k, v = tokens.recall(self.layer, k, v)
        mixed = attention(q, k, v, tokens.spans, head_size=self.head_size, longest=tokens.longest)
        return self.out(mixed, tokens.dropout_keys)[0]


class Mlp(Module):
    def __init__(self, config: DecoderConfig, dtype: DType):
        self.gate_up = Projections(
            dtype, config.width, gate_proj=config.mlp_width, up_proj=config.mlp_width
        )
        self.down = Projections(dtype, config.mlp_width, down_proj=config.width)

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        return self.down(swiglu(*self.gate_up(x, dropout_keys)), dropout_keys)[0]


class Block(Module):
    """Returns its last change to the residual stream unadded: the next norm adds it for free."""

    def __init__(self, config: DecoderConfig, dtype: DType, layer: int):
        self.input_layernorm = ResidualNorm(dtype, config.width, config.norm_eps)
        self.self_attn = SelfAttention(config, dtype, layer)
        self.post_attention_layernorm = ResidualNorm(dtype, config.width, config.norm_eps)
        self.mlp = Mlp(config, dtype)

    def __call__(
        self, stream: Tensor, change: Tensor | None, tokens: Tokens, angles: Angles
    ) -> tuple[Tensor, Tensor]:
        stream, x = self.input_layernorm(stream, change)
        stream, x = self.post_attention_layernorm(stream, self.self_attn(x, tokens, angles))
        return stream, self.mlp(x, tokens.dropout_keys)


class Decoder(Module):
    def __init__(self, config: DecoderConfig, dtype: DType):
        self.embed_tokens = TokenTable(dtype, config.vocabulary, config.width)
        self.layers = [Block(config, dtype, layer) for layer in range(config.layers)]
        self.norm = ResidualNorm(dtype, config.width, config.norm_eps)
        self.frequencies = Tensor((config.head_size // 2,), dtypes.float32)

    def __call__(self, tokens: Tokens) -> Tensor:
        angles = rotation(tokens.positions, self.frequencies)
        stream, change = self.embed_tokens(tokens.ids), None
        for block in self.layers:
            with tape.block():
                stream, change = block(stream, change, tokens, angles)
        return self.norm(stream, change)[1]

    def own_slots(self) -> dict[str, Slot]:
        return {}  # the frequencies come from the configuration


class LanguageModel(Module):
    def __init__(self, config: DecoderConfig, dtype: DType):
        self.config, self.dtype = config, dtype
        self.model = Decoder(config, dtype)
        self.lm_head = None if config.tied else TokenTable(dtype, config.vocabulary, config.width)
        if config.nf4_group:
            for _, layer in projections(self):
                layer.quantize(config.nf4_group)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.model.embed_tokens).weight
