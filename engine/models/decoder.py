"""A decoder-only transformer over packed sequences. Activations are (tokens, width).

Attributes are named as Llama's weights; `DecoderConfig.spelt` gives another family's names.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from engine.graph import dtypes, tape
from engine.graph.dtypes import DType, HostArray
from engine.graph.tensor import Tensor
from engine.models.config import DecoderConfig, Rotary
from engine.nn.component import Component
from engine.nn.layers import LayerNorm, Norm, Projections, Scorer, projections
from engine.nn.tables import Embedding, Head
from engine.ops import elementwise
from engine.ops.activations import Geglu, Swiglu
from engine.ops.attention import attention, fields, for_each_query
from engine.ops.rotary import rotated
from engine.ops.views import split

ACTIVATIONS = {"silu": Swiglu(), "gelu": Geglu()}


class Tokens(NamedTuple):
    ids: Tensor
    positions: Tensor
    spans: Tensor  # see `engine.ops.attention`
    longest: int
    dropout_keys: Tensor | None = None  # one for each token, when training
    # From a layer's number and new keys and values, all that it may attend to, if that is more.
    recall: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]] = lambda layer, k, v: (k, v)
    lengths: Tensor | None = None  # a column: of each span's sequence, if that goes on after it


Angles = Mapping[Rotary, tuple[Tensor, Tensor]]


def _norm(config: DecoderConfig, dtype: DType, width: int | None = None) -> Norm:
    if config.norm == "layer":
        return LayerNorm(dtype, config.width, config.norm_eps)
    offset = float(config.norm == "rms plus one")
    return Norm(dtype, width or config.width, config.norm_eps, offset)


def _linear(
    config: DecoderConfig, dtype: DType, inputs: int, bias: bool, fused: str = "", **outputs: int
) -> Projections:
    parts = {fused: sum(outputs.values())} if fused and config.fused else outputs
    named = {config.spelt(name): rows for name, rows in parts.items()}
    return Projections(dtype, inputs, named, bias, config.transposed, tuple(outputs.values()))


class Rotation(Component):
    def __init__(self, rotary: Rotary):
        self.rotary = rotary
        self.frequencies = Tensor((2, len(rotary.frequencies)), dtypes.float32)

    def __call__(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        rows, rotary = tokens.ids.shape[0], self.rotary
        frequencies, long = split(self.frequencies, [1, 1], axis=0)
        if rotary.long_frequencies and tokens.longest > rotary.original_context:
            lengths = fields(tokens.spans)[3] if tokens.lengths is None else tokens.lengths
            is_long = for_each_query(lengths, tokens.spans, rows) > rotary.original_context
            frequencies = elementwise.where(is_long, long, frequencies)
        angles = tokens.positions.reshape(rows, 1) * frequencies
        return elementwise.cos(angles) * rotary.gain, elementwise.sin(angles) * rotary.gain

    def constants(self) -> dict[Tensor, HostArray]:
        short, long = self.rotary.frequencies, self.rotary.long_frequencies
        return {self.frequencies: np.array([short, long or short])}


class SelfAttention(Component):
    def __init__(self, config: DecoderConfig, dtype: DType, layer: int):
        self.config, self.layer = config, layer
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = _linear(config, dtype, config.width, config.qkv_bias, "qkv_proj", **outputs)
        self.out = _linear(config, dtype, queries, config.output_bias, o_proj=config.width)
        if config.qk_norm:
            self.q_norm, self.k_norm = (_norm(config, dtype, config.head_size) for _ in "qk")

    def __call__(self, x: Tensor, tokens: Tokens, angles: Angles) -> Tensor:
        config, (rotary, window) = self.config, self.config.blocks[self.layer]
        q, k, v = self.qkv(x, tokens.dropout_keys)
        if config.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary:
            q, k = (rotated(x, *angles[rotary], config.head_size) for x in (q, k))
        mixed = attention(
            q,
            *tokens.recall(self.layer, k, v),
            tokens.spans,
            head_size=config.head_size,
            longest=tokens.longest,
            scale=config.attention_scale,
            window=window,
            cap=config.attention_cap,
        )
        return self.out(mixed, tokens.dropout_keys)[0]


class Mlp(Component):
    def __init__(self, config: DecoderConfig, dtype: DType):
        parts, fused = ["gate_proj", "up_proj"], "gate_up_proj"
        if not config.gated:
            parts, fused = ["up_proj"], ""
        outputs, bias = dict.fromkeys(parts, config.mlp_width), config.mlp_bias
        self.up = _linear(config, dtype, config.width, bias, fused, **outputs)
        self.down = _linear(config, dtype, config.mlp_width, bias, down_proj=config.width)
        self.activation = ACTIVATIONS[config.activation]

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        (hidden,) = self.activation(*self.up(x, dropout_keys))
        return self.down(hidden, dropout_keys)[0]


class Block(Component):
    """Returns its last change to the residual stream unadded: the next norm adds it for free."""

    def __init__(self, config: DecoderConfig, dtype: DType, layer: int):
        def output_norm() -> Callable[[Tensor], Tensor]:
            return _norm(config, dtype) if config.output_norms else lambda x: x

        self.input_layernorm = _norm(config, dtype)
        self.self_attn = SelfAttention(config, dtype, layer)
        self.attention_output_norm = output_norm()
        self.post_attention_layernorm = _norm(config, dtype)
        self.mlp = Mlp(config, dtype)
        self.mlp_output_norm = output_norm()

    def __call__(
        self, stream: Tensor, change: Tensor | None, tokens: Tokens, angles: Angles
    ) -> tuple[Tensor, Tensor]:
        stream, x = self.input_layernorm.after_adding(stream, change)
        change = self.attention_output_norm(self.self_attn(x, tokens, angles))
        stream, x = self.post_attention_layernorm.after_adding(stream, change)
        return stream, self.mlp_output_norm(self.mlp(x, tokens.dropout_keys))


class Decoder(Component):
    def __init__(self, config: DecoderConfig, dtype: DType):
        self.config = config
        self.embed_tokens = Embedding(dtype, config.vocabulary, config.width, config.padding_id)
        if config.learned_positions:
            self.embed_positions = Embedding(dtype, config.context, config.width)
        self.layers = [Block(config, dtype, layer) for layer in range(config.layers)]
        self.norm = _norm(config, dtype)
        self.rotations = [Rotation(x) for x in dict.fromkeys(x for x, _ in config.blocks) if x]

    def __call__(self, tokens: Tokens) -> Tensor:
        angles = {rotation.rotary: rotation(tokens) for rotation in self.rotations}
        stream, change = self.embed_tokens(tokens.ids), None
        if self.config.embedding_scale != 1:
            stream = stream * self.config.embedding_scale
        if self.config.learned_positions:
            change = self.embed_positions(tokens.positions)
        for block in self.layers:
            with tape.block():
                stream, change = block(stream, change, tokens, angles)
        return self.norm.after_adding(stream, change)[1]


class LanguageModel(Component):
    def __init__(self, config: DecoderConfig, dtype: DType):
        self.config, self.dtype = config, dtype
        self.model = Decoder(config, dtype)
        if config.labels:
            self.score = Scorer(config.width, len(config.labels.names))
        else:
            self.lm_head = Head(self.model.embed_tokens.table, config.tied, config.logit_cap)
        if config.nf4_group:
            for path, layer in projections(self):
                parts = [part for part in layer.outputs if config.is_in_nf4(path + part)]
                layer.quantize(config.nf4_group, parts)

    def modules(self, path: str = "") -> Iterator[tuple[str, Component]]:
        return ((self.config.spelt(name), module) for name, module in super().modules(path))
