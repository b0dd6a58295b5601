"""Self-attention, and the rotary position embedding that it uses."""

from dataclasses import replace

import numpy as np

from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.models.config import AttentionConfig, ModelConfig, RopeConfig
from engine.models.inputs import Context, ModelInputs
from engine.models.mixers.base import TokenMixer
from engine.models.parts import make_linear, make_norm
from engine.nn.dropout import Dropout
from engine.nn.layer import Layer
from engine.ops import elementwise
from engine.ops.activations import sigmoid
from engine.ops.attention import attention, fields, for_each_query, with_random_keys
from engine.ops.indexing import put_rows, take_rows
from engine.ops.norm import unit_rms
from engine.ops.rotary import rotated
from engine.ops.views import halves, split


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


class Attention(TokenMixer):
    """Self-attention, causal or bidirectional, with grouped key and value heads."""

    module_name = "self_attn"

    def __init__(self, model: ModelConfig, config: AttentionConfig, dtype: DType):
        self.config, self.eps, dim = config, model.norm_eps, model.hidden_size
        q_dim, kv_dim = (n * config.head_dim for n in (config.num_heads, config.num_kv_heads))
        self.kv_dims = () if config.shares_kv else (kv_dim, kv_dim)
        self.flops_per_pair = 4 * q_dim
        outputs = {"q_proj": 2 * q_dim if config.output_gate == "q_proj" else q_dim}
        if not config.shares_kv:
            outputs |= {"k_proj": kv_dim} | ({} if config.k_is_v else {"v_proj": kv_dim})
        fused = "qkv_proj" if config.fused else ""
        self.qkv_proj = make_linear(model, dtype, dim, config.qkv_bias, fused, **outputs)
        self.o_proj = make_linear(model, dtype, q_dim, config.output_bias, o_proj=dim)
        if config.qk_norm:
            sizes = (q_dim, kv_dim) if config.qk_norm == "all heads" else (config.head_dim,) * 2
            self.q_norm = make_norm(model, dtype, sizes[0])
            if not config.shares_kv:
                self.k_norm = make_norm(model, dtype, sizes[1])
        if config.output_gate == "g_proj":
            self.g_proj = make_linear(model, dtype, dim, False, g_proj=config.num_heads)
        self.sinks = Tensor((config.num_heads,), dtype) if config.sinks else None
        self.attn_dropout = Dropout(model.dropout.attention)  # which the op applies
        self.dropout = Dropout(model.dropout.attention_output)

    @staticmethod
    def can_share_prefixes(config: AttentionConfig) -> bool:
        return config.is_causal

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        config, inputs, gate = self.config, context.inputs, None
        q, *projected = self.qkv_proj(x, inputs.dropout_keys)
        if config.output_gate == "q_proj":  # within each head come the query and then its gate
            q, gate = map(self._merged, halves(self._by_head(q)))
        elif config.output_gate == "g_proj":
            (gate,) = self.g_proj(x, inputs.dropout_keys)
        q = self._queries(q, context)
        if projected:
            k, v = projected[0], projected[-1]
            context.kv[config] = self._all_keys(*self._new_keys(k, v, context), inputs)
        offsets, keys = inputs.seq_offsets, inputs.dropout_keys
        dropout = 0.0 if keys is None else self.attn_dropout.probability
        output = attention(
            q,
            *context.kv[replace(config, shares_kv=False)],
            with_random_keys(offsets, keys) if dropout and keys is not None else offsets,
            head_dim=config.head_dim,
            max_seqlen=inputs.max_seqlen,
            scale=config.scale,
            window=config.window,
            softcap=config.softcap,
            is_causal=config.is_causal,
            dropout=dropout,
            site=self.attn_dropout.site if dropout else 0,
            sinks=self.sinks,
        )
        if gate is not None:
            output = self._merged(self._by_head(output) * sigmoid(self._by_head(gate)))
        return self.dropout(self.o_proj(output, keys)[0], keys)

    def _queries(self, q: Tensor, context: Context) -> Tensor:
        q = self._rotated(self.q_norm(q) if self.config.qk_norm else q, context)
        if self.config.query_scaling:
            (beta, length), inputs = self.config.query_scaling, context.inputs
            if inputs.max_seqlen > length:
                periods = ((inputs.positions[:, None] + 0.5) / length).to(dtypes.int32)
                q = (q * (1 + beta * elementwise.log(1.0 + periods))).to(q.dtype)
        return q

    def _new_keys(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        k = self._rotated(self.k_norm(k) if self.config.qk_norm else k, context)
        return k, unit_rms(v, self.config.head_dim, self.eps) if self.config.v_norm else v

    def _all_keys(self, k: Tensor, v: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        """Return the keys and values to attend to, with those of the cache or of any prefixes."""
        if inputs.cache_rows is not None:
            k_cache, v_cache = inputs.cache[self]
            k, v = put_rows(k_cache, inputs.cache_rows, k), put_rows(v_cache, inputs.cache_rows, v)
            k_cache.assign(k)
            v_cache.assign(v)
        elif inputs.key_rows is not None:
            k, v = take_rows(k, inputs.key_rows), take_rows(v, inputs.key_rows)
        return k, v

    def _rotated(self, x: Tensor, context: Context) -> Tensor:
        rope = self.config.rotary
        return rotated(x, *context.cos_sin[rope], self.config.head_dim) if rope else x

    def _by_head(self, x: Tensor) -> Tensor:
        heads = self.config.num_heads
        return x.reshape(x.shape[0], heads, static(x.shape[1]) // heads)

    def _merged(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape[0], self.config.num_heads * self.config.head_dim)
