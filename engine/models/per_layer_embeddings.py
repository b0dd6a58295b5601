"""Gemma 4's per-layer embeddings, which give each token a small input of its own in every layer."""

from collections.abc import Sequence

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig, PerLayerEmbeddingConfig
from engine.models.feed_forward import ACTIVATIONS
from engine.models.inputs import ModelInputs
from engine.models.parts import make_linear, make_norm
from engine.nn.embedding import OnDiskEmbedding
from engine.nn.layer import Layer
from engine.ops.views import split


class PerLayerEmbeddings(Layer):
    """The table and the projection of the main embeddings that make every layer's input."""

    def __init__(self, model: ModelConfig, config: PerLayerEmbeddingConfig, dtype: DType):
        self.size, self.num_layers = config.hidden_size, model.num_layers
        dim, width = model.hidden_size, self.size * self.num_layers
        table = OnDiskEmbedding(dtype, config.vocab_size, width, model.pad_token_id)
        self.embed_tokens_per_layer = table
        self.projection = make_linear(model, dtype, dim, False, per_layer_model_projection=width)
        self.per_layer_projection_norm = make_norm(model, dtype, self.size)

    def __call__(self, embeddings: Tensor, inputs: ModelInputs) -> Sequence[Tensor]:
        (projected,) = self.projection(embeddings, inputs.dropout_keys)
        projected = self.per_layer_projection_norm(projected * self.projection.in_features**-0.5)
        total = projected + self.embed_tokens_per_layer(inputs.ids) * self.size**0.5
        return split(total * 2**-0.5, [self.size] * self.num_layers)

    def prefix(self, attribute: str) -> str:
        return ""


class PerLayerInput(Layer):
    """A layer's third sublayer, which gates the token's input for that layer."""

    def __init__(self, model: ModelConfig, config: PerLayerEmbeddingConfig, dtype: DType):
        dim, size = model.hidden_size, config.hidden_size
        self.gate = make_linear(model, dtype, dim, False, per_layer_input_gate=size)
        self.projection = make_linear(model, dtype, size, False, per_layer_projection=dim)
        self.post_per_layer_input_norm = make_norm(model, dtype)
        self.act_fn = ACTIVATIONS[model.mlp.activation]

    def __call__(self, x: Tensor, layer_input: Tensor, dropout_keys: Tensor | None) -> Tensor:
        (gated,) = self.act_fn(*self.gate(x, dropout_keys), layer_input)
        return self.post_per_layer_input_norm(*self.projection(gated, dropout_keys))

    def prefix(self, attribute: str) -> str:
        return ""
