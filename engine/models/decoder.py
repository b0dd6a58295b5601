"""A decoder-only transformer over packed sequences. Activations are (tokens, hidden_size).

Attributes are named as Llama's weights; `ModelConfig.hf_name` gives another family's names.
"""

from collections.abc import Sequence

from engine.graph import tape
from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig, MoEConfig
from engine.models.feed_forward import MLP, FeedForward
from engine.models.inputs import Context, ModelInputs
from engine.models.mixers import MIXERS
from engine.models.mixers.attention import RotaryEmbedding
from engine.models.moe import make_moe
from engine.models.parts import make_norm
from engine.models.per_layer_embeddings import PerLayerEmbeddings, PerLayerInput
from engine.nn.dropout import Dropout
from engine.nn.embedding import Embedding
from engine.nn.layer import Layer
from engine.nn.norm import Norm


class DecoderLayer(Layer):
    """A transformer block. It returns its last output unadded, for the next norm to add."""

    own_buffers = ("layer_scalar",)

    def __init__(self, config: ModelConfig, dtype: DType, layer_idx: int):
        def norm(exists: bool) -> Norm:
            return make_norm(config, dtype) if exists else Norm()

        self.config, self.layer_idx = config, layer_idx
        mixer, mlp = config.layers[layer_idx]
        self.input_layernorm = norm(config.input_norms)
        self.mixer = MIXERS[type(mixer)](config, mixer, dtype)
        self.attention_output_norm = norm(config.output_norms)
        self.post_attention_layernorm = norm(config.input_norms)
        self.mlp: FeedForward = (
            make_moe(config, mlp, dtype) if isinstance(mlp, MoEConfig) else MLP(config, mlp, dtype)
        )
        self.mlp_output_norm = norm(config.output_norms)
        if config.per_layer_embeddings:
            self.per_layer_input = PerLayerInput(config, config.per_layer_embeddings, dtype)
        if config.layer_scalars:
            self.layer_scalar = Tensor((1,), dtype)

    def __call__(
        self,
        residual: Tensor,
        hidden: Tensor | None,
        context: Context,
        layer_inputs: Sequence[Tensor],
    ) -> tuple[Tensor, Tensor | None]:
        keys, multiplier = context.inputs.dropout_keys, self.config.residual_multiplier
        residual, x = self.input_layernorm.add_norm(residual, hidden)
        hidden = self.attention_output_norm(self.mixer(x, context)) * multiplier
        residual, x = self.post_attention_layernorm.add_norm(residual, hidden)
        hidden = self.mlp_output_norm(self.mlp(x, residual, context.inputs)) * multiplier
        if layer_inputs:
            residual = residual + hidden
            hidden = self.per_layer_input(residual, layer_inputs[self.layer_idx], keys)
        if self.config.layer_scalars:
            return (residual + hidden) * self.layer_scalar, None
        return residual, hidden


class Decoder(Layer):
    """The embeddings, layers and final norm, which map token ids to hidden states."""

    def __init__(self, config: ModelConfig, dtype: DType):
        self.config, dim = config, config.hidden_size
        self.embed_tokens = Embedding(dtype, config.vocab_size, dim, config.pad_token_id)
        if config.learned_positions:
            self.embed_positions = Embedding(dtype, config.max_position_embeddings, dim)
        if config.per_layer_embeddings:
            self.per_layer = PerLayerEmbeddings(config, config.per_layer_embeddings, dtype)
        self.dropout = Dropout(config.dropout.embeddings)
        self.layers = [DecoderLayer(config, dtype, i) for i in range(config.num_layers)]
        self.norm = make_norm(config, dtype)
        self.rotary_embs = [RotaryEmbedding(rope) for rope in config.ropes]

    def __call__(self, inputs: ModelInputs) -> Tensor:
        config = self.config
        context = Context(inputs, {emb.rope: emb(inputs) for emb in self.rotary_embs}, {})
        residual = self.embed_tokens(inputs.ids) * config.embedding_scale
        hidden = self.embed_positions(inputs.positions) if config.learned_positions else None
        if hidden is not None and config.dropout.embeddings:
            residual, hidden = self.dropout(residual + hidden, inputs.dropout_keys), None
        layer_inputs = self.per_layer(residual, inputs) if config.per_layer_embeddings else ()
        for layer in self.layers:
            with tape.block():
                residual, hidden = layer(residual, hidden, context, layer_inputs)
        return self.norm.add_norm(residual, hidden)[1]
