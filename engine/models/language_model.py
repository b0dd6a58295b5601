"""A decoder or an encoder, with the head that its config calls for."""

from collections.abc import Callable, Iterator

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.models.config import EncoderConfig, ModelConfig
from engine.models.decoder import Decoder
from engine.models.encoder import Encoder
from engine.models.parts import make_linear, make_norm
from engine.models.weight_formats.mxfp4 import Mxfp4
from engine.models.weight_formats.nf4 import store_in_nf4
from engine.nn.dropout import Dropout, number_sites
from engine.nn.embedding import LMHead
from engine.nn.grouped_linear import GroupedLinear
from engine.nn.layer import Layer
from engine.nn.linear import Fp32Linear, linears
from engine.nn.norm import Norm
from engine.ops.activations import gelu, relu, tanh
from engine.ops.elementwise import wide
from engine.ops.norm import unit_length

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": tanh,
    "relu": relu,
    "gelu_exact": gelu,
}


class Pooler(Layer):
    """The hidden layer between an encoder's pooled state and its classifier."""

    def __init__(self, config: ModelConfig, own: EncoderConfig, dtype: DType):
        dim, self.dtype = config.hidden_size, dtype
        self.input_dropout = Dropout(config.dropout.pooler_input)
        self.dense = make_linear(config, dtype, dim, own.pooler_bias, pooler_dense=dim)
        self.act_fn = ACTIVATIONS[own.pooler_activation]
        self.pooler_norm = Norm() if own.post_norm else make_norm(config, dtype)
        self.dropout = Dropout(config.dropout.classifier)

    def __call__(self, pooled: Tensor, keys: Tensor | None) -> Tensor:
        (x,) = self.dense(self.input_dropout(pooled.to(self.dtype), keys), keys)
        return self.dropout(self.pooler_norm(self.act_fn(x)), keys)

    def prefix(self, attribute: str) -> str:
        return ""  # each family has its parts in another place


class LanguageModel(Layer):
    """A model with an LM head, with a classifier's head, or with an embedding model's modules."""

    def __init__(self, config: ModelConfig, dtype: DType):
        self.config, self.dtype, own, width = config, dtype, config.encoder, config.hidden_size
        self.model = Encoder(config, own, dtype) if own else Decoder(config, dtype)
        for path, layer in linears(self) if config.nf4_group or config.saved_in_mxfp4 else ():
            if config.saved_in_mxfp4 and isinstance(layer, GroupedLinear):
                layer.formats = (Mxfp4(layer.parts, layer.in_features),)
            elif config.nf4_group and (config.saved_in_nf4 or not layer.is_gate):
                parts = [part for part in layer.parts if config.is_in_nf4(path + part)]
                store_in_nf4(layer, config.nf4_group, parts)
        if config.labels:
            self.pooler = Pooler(config, own, dtype) if own else None
            self.score = Fp32Linear(width, len(config.labels.names), bias=bool(own))
        elif config.sentence:
            self.projections = []
            for dense in config.sentence.dense:
                self.projections.append(Fp32Linear(width, width := dense.out_features, dense.bias))
        else:
            table = self.model.embed_tokens.table
            logits = config.logit_scale, config.logit_softcap
            self.lm_head = LMHead(table, config.tie_embeddings, *logits)
        number_sites(self)

    def classify(self, pooled: Tensor, dropout_keys: Tensor | None) -> Tensor:
        """Return a classifier's logits, or a regressor's value, for each pooled state."""
        return self.score(self.pooler(pooled, dropout_keys) if self.pooler else pooled)

    def embed(self, pooled: Tensor) -> Tensor:
        """Return the embedding of each pooled state, in float32."""
        x, sentence = wide(pooled), self.config.sentence
        for number, dense in enumerate(sentence.dense if sentence else ()):
            x = ACTIVATIONS[dense.activation](self.projections[number](x))
        return unit_length(x) if sentence and sentence.normalize else x

    def modules(self, path: str = "") -> Iterator[tuple[str, Layer]]:
        return ((self.config.hf_name(name), module) for name, module in super().modules(path))
