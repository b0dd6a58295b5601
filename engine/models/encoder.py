"""A bidirectional transformer over packed sequences, as BERT and its descendants are."""

from engine.graph import tape
from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import AttentionConfig, EncoderConfig, MLPConfig, ModelConfig
from engine.models.feed_forward import MLP
from engine.models.inputs import Context, ModelInputs
from engine.models.mixers.attention import Attention, RotaryEmbedding
from engine.models.parts import make_norm
from engine.nn.dropout import Dropout
from engine.nn.embedding import Embedding
from engine.nn.layer import Layer
from engine.nn.norm import Norm


class EncoderLayer(Layer):
    """A transformer block with a norm after each residual sum or, in ModernBERT, before it."""

    def __init__(self, config: ModelConfig, post_norm: bool, dtype: DType, layer_idx: int):
        attention, mlp = config.layers[layer_idx]
        assert isinstance(attention, AttentionConfig)
        assert isinstance(mlp, MLPConfig)
        self.post_norm = post_norm
        self.mixer = Attention(config, attention, dtype)
        # Before the first layer, the embeddings' norm serves.
        self.attn_norm = make_norm(config, dtype) if post_norm or layer_idx else Norm()
        self.mlp = MLP(config, mlp, dtype)
        self.mlp_norm = make_norm(config, dtype)

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        if self.post_norm:
            x = self.attn_norm(x + self.mixer(x, context))
            return self.mlp_norm(x + self.mlp(x, x, context.inputs))
        x = x + self.mixer(self.attn_norm(x), context)
        return x + self.mlp(self.mlp_norm(x), x, context.inputs)


class Encoder(Layer):
    """The embeddings and layers, which map token ids to hidden states."""

    def __init__(self, config: ModelConfig, own: EncoderConfig, dtype: DType):
        self.config, self.own, dim = config, own, config.hidden_size
        self.embed_tokens = Embedding(dtype, config.vocab_size, dim, config.pad_token_id)
        if config.learned_positions:
            positions = own.first_position + config.max_position_embeddings
            self.embed_positions = Embedding(dtype, positions, dim)
        if own.type_vocab_size:
            self.embed_token_types = Embedding(dtype, own.type_vocab_size, dim)
        self.embed_norm, self.dropout = make_norm(config, dtype), Dropout(config.dropout.embeddings)
        numbers = range(config.num_layers)
        self.layers = [EncoderLayer(config, own.post_norm, dtype, i) for i in numbers]
        self.norm = Norm() if own.post_norm else make_norm(config, dtype)
        self.rotary_embs = [RotaryEmbedding(rope) for rope in config.ropes]

    def __call__(self, inputs: ModelInputs) -> Tensor:
        context = Context(inputs, {emb.rope: emb(inputs) for emb in self.rotary_embs}, {})
        x = self.dropout(self.embed_norm(self._embedded(inputs)), inputs.dropout_keys)
        for layer in self.layers:
            with tape.block():
                x = layer(x, context)
        return self.norm(x)

    def _embedded(self, inputs: ModelInputs) -> Tensor:
        x, types = self.embed_tokens(inputs.ids), inputs.token_types
        if self.own.type_vocab_size:
            types = inputs.ids * 0 if types is None or self.own.type_vocab_size == 1 else types
            x = x + self.embed_token_types(types)
        if self.config.learned_positions:
            x = x + self.embed_positions(inputs.positions + self.own.first_position)
        return x
