"""A decoder-only transformer over packed sequences. Activations are (tokens, hidden_size).

Attributes are named as Llama's weights; `DecoderConfig.hf_name` gives another family's names.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from engine.graph import dtypes, tape
from engine.graph.dtypes import DType, HostArray
from engine.graph.tensor import Tensor
from engine.models.config import DecoderConfig, RopeConfig
from engine.models.weight_formats.nf4 import store_in_nf4
from engine.nn.embedding import Embedding, LMHead
from engine.nn.layer import Layer
from engine.nn.linear import FusedLinear, ScoreHead, fused_linears
from engine.nn.norm import LayerNorm, RMSNorm
from engine.ops import elementwise
from engine.ops.activations import Geglu, Swiglu
from engine.ops.attention import attention, fields, for_each_query
from engine.ops.rotary import rotated
from engine.ops.views import split

ACTIVATIONS = {"silu": Swiglu(), "gelu": Geglu()}


class ModelInputs(NamedTuple):
    """The inputs of a forward pass: sequences packed end to end, and their offsets."""

    ids: Tensor
    positions: Tensor
    seq_offsets: Tensor  # see `engine.ops.attention`
    max_seqlen: int
    dropout_keys: Tensor | None = None  # a random key for each token, when training
    # Maps a layer's index and new keys and values to all that it attends to, as a KV cache does.
    update_kv: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] = lambda _, k, v: (k, v)
    seq_lens: Tensor | None = None  # (sequences, 1): their full lengths, in chunked prefill


CosSin = Mapping[RopeConfig, tuple[Tensor, Tensor]]


def _norm(config: DecoderConfig, dtype: DType, dim: int | None = None) -> RMSNorm:
    if config.norm == "layer":
        return LayerNorm(dtype, config.hidden_size, config.norm_eps)
    offset = float(config.norm == "rms plus one")
    return RMSNorm(dtype, dim or config.hidden_size, config.norm_eps, offset)


def _linear(
    config: DecoderConfig, dtype: DType, in_dim: int, bias: bool, fused: str = "", **outputs: int
) -> FusedLinear:
    parts = {fused: sum(outputs.values())} if fused and config.fused else outputs
    named = {config.hf_name(name): rows for name, rows in parts.items()}
    return FusedLinear(dtype, in_dim, named, bias, config.transposed, tuple(outputs.values()))


class RotaryEmbedding(Layer):
    """RoPE's cosines and sines for each token's position."""

    def __init__(self, rope: RopeConfig):
        self.rope = rope
        self.inv_freq = Tensor((2, len(rope.frequencies)), dtypes.float32)  # short, then long

    def __call__(self, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        tokens, offsets, rope = inputs.ids.shape[0], inputs.seq_offsets, self.rope
        inv_freq, long_inv_freq = split(self.inv_freq, [1, 1], axis=0)
        if rope.long_frequencies and inputs.max_seqlen > rope.original_context:
            seq_lens = fields(offsets)[3] if inputs.seq_lens is None else inputs.seq_lens
            is_long = for_each_query(seq_lens, offsets, tokens) > rope.original_context
            inv_freq = elementwise.where(is_long, long_inv_freq, inv_freq)
        angles, scale = inputs.positions.reshape(tokens, 1) * inv_freq, rope.attention_factor
        return elementwise.cos(angles) * scale, elementwise.sin(angles) * scale

    def constants(self) -> dict[Tensor, HostArray]:
        short, long = self.rope.frequencies, self.rope.long_frequencies
        return {self.inv_freq: np.array([short, long or short])}


class Attention(Layer):
    """Causal self-attention with grouped key and value heads."""

    def __init__(self, config: DecoderConfig, dtype: DType, layer_idx: int):
        self.config, self.layer_idx = config, layer_idx
        dim, q_dim = config.hidden_size, config.num_heads * config.head_dim
        kv_dim = config.num_kv_heads * config.head_dim
        outputs = {"q_proj": q_dim, "k_proj": kv_dim, "v_proj": kv_dim}
        self.qkv_proj = _linear(config, dtype, dim, config.qkv_bias, "qkv_proj", **outputs)
        self.o_proj = _linear(config, dtype, q_dim, config.output_bias, o_proj=dim)
        if config.qk_norm:
            self.q_norm, self.k_norm = (_norm(config, dtype, config.head_dim) for _ in "qk")

    def __call__(self, x: Tensor, inputs: ModelInputs, cos_sin: CosSin) -> Tensor:
        config, (rope, window) = self.config, self.config.layers[self.layer_idx]
        q, k, v = self.qkv_proj(x, inputs.dropout_keys)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rope:
            q, k = (rotated(x, *cos_sin[rope], config.head_dim) for x in (q, k))
        output = attention(
            q,
            *inputs.update_kv(self.layer_idx, k, v),
            inputs.seq_offsets,
            head_dim=config.head_dim,
            max_seqlen=inputs.max_seqlen,
            scale=config.attention_scale,
            window=window,
            softcap=config.attention_softcap,
        )
        return self.o_proj(output, inputs.dropout_keys)[0]


class MLP(Layer):
    """The feed-forward network. If it is gated, `up_proj` computes the gate as well."""

    def __init__(self, config: DecoderConfig, dtype: DType):
        parts = ["gate_proj", "up_proj"] if config.gated else ["up_proj"]
        fused = "gate_up_proj" if config.gated else ""
        dim, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.up_proj = _linear(config, dtype, dim, bias, fused, **dict.fromkeys(parts, inner))
        self.down_proj = _linear(config, dtype, inner, bias, down_proj=dim)
        self.act_fn = ACTIVATIONS[config.activation]

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        (hidden,) = self.act_fn(*self.up_proj(x, dropout_keys))
        return self.down_proj(hidden, dropout_keys)[0]


class DecoderLayer(Layer):
    """A transformer block. It returns the MLP's output unadded, for the next norm to add."""

    def __init__(self, config: DecoderConfig, dtype: DType, layer_idx: int):
        def output_norm() -> Callable[[Tensor], Tensor]:
            return _norm(config, dtype) if config.output_norms else lambda x: x

        self.input_layernorm = _norm(config, dtype)
        self.self_attn = Attention(config, dtype, layer_idx)
        self.attention_output_norm = output_norm()
        self.post_attention_layernorm = _norm(config, dtype)
        self.mlp = MLP(config, dtype)
        self.mlp_output_norm = output_norm()

    def __call__(
        self, residual: Tensor, hidden: Tensor | None, inputs: ModelInputs, cos_sin: CosSin
    ) -> tuple[Tensor, Tensor]:
        residual, x = self.input_layernorm.add_norm(residual, hidden)
        hidden = self.attention_output_norm(self.self_attn(x, inputs, cos_sin))
        residual, x = self.post_attention_layernorm.add_norm(residual, hidden)
        return residual, self.mlp_output_norm(self.mlp(x, inputs.dropout_keys))


class Decoder(Layer):
    """The embeddings, layers and final norm, which map token ids to hidden states."""

    def __init__(self, config: DecoderConfig, dtype: DType):
        self.config, dim = config, config.hidden_size
        self.embed_tokens = Embedding(dtype, config.vocab_size, dim, config.pad_token_id)
        if config.learned_positions:
            self.embed_positions = Embedding(dtype, config.max_position_embeddings, dim)
        self.layers = [DecoderLayer(config, dtype, i) for i in range(config.num_layers)]
        self.norm = _norm(config, dtype)
        ropes = dict.fromkeys(layer.rotary for layer in config.layers)
        self.rotary_embs = [RotaryEmbedding(rope) for rope in ropes if rope]

    def __call__(self, inputs: ModelInputs) -> Tensor:
        cos_sin = {emb.rope: emb(inputs) for emb in self.rotary_embs}
        residual, hidden = self.embed_tokens(inputs.ids), None
        if self.config.embedding_scale != 1:
            residual = residual * self.config.embedding_scale
        if self.config.learned_positions:
            hidden = self.embed_positions(inputs.positions)
        for layer in self.layers:
            with tape.block():
                residual, hidden = layer(residual, hidden, inputs, cos_sin)
        return self.norm.add_norm(residual, hidden)[1]


class LanguageModel(Layer):
    """A decoder with an LM head or, if its config has labels, a score head."""

    def __init__(self, config: DecoderConfig, dtype: DType):
        self.config, self.dtype = config, dtype
        self.model = Decoder(config, dtype)
        if config.labels:
            self.score = ScoreHead(config.hidden_size, len(config.labels.names))
        else:
            table = self.model.embed_tokens.table
            self.lm_head = LMHead(table, config.tie_embeddings, config.logit_softcap)
        if config.nf4_group:
            for path, layer in fused_linears(self):
                parts = [part for part in layer.parts if config.is_in_nf4(path + part)]
                store_in_nf4(layer, config.nf4_group, parts)

    def modules(self, path: str = "") -> Iterator[tuple[str, Layer]]:
        return ((self.config.hf_name(name), module) for name, module in super().modules(path))
