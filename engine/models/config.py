"""A model's configuration, named as in config.json where possible, with Llama's defaults."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from engine.data.labels import Labels
from engine.formats.sentence_transformers import Pooling, SentenceConfig

MAX_LAYERS = 10_000
HEAD = "lm_head.weight"
LANGUAGE_MODEL = "model.language_model"  # the path of a multimodal model's decoder
SLIDING, FULL = "sliding_attention", "full_attention"  # as in config.json's layer_types

Activation: TypeAlias = Literal["silu", "gelu", "gelu_exact"]  # "gelu" is the tanh form


@dataclass(frozen=True)
class RopeConfig:
    """The parameters of a rotary position embedding (RoPE)."""

    theta: float
    frequencies: tuple[float, ...]  # one for each rotated pair of a head's values
    attention_factor: float = 1.0  # scales the cosines and sines
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, beyond `original_context`
    # The scaling that the frequencies were derived with.
    kind: str = field(default="default", compare=False)
    factor: float = field(default=1.0, compare=False)
    original_context: int = field(default=0, compare=False)


@dataclass(frozen=True)
class AttentionConfig:
    """The settings of one layer's attention."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary: RopeConfig | None = None
    window: int | None = None  # the keys that a query sees on either side, counting its own
    is_causal: bool = True
    scale: float | None = None  # by default 1 / sqrt(head_dim)
    softcap: float = 0.0
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    v_norm: bool = False  # of each head, without a weight
    k_is_v: bool = False  # the values are k_proj's output
    shares_kv: bool = False  # it has the keys and values of the last layer that is otherwise equal
    # A sigmoid gate on the output: for each value, from q_proj, or for each head, from g_proj.
    output_gate: Literal["q_proj", "g_proj"] | None = None
    # (beta, length): the queries are multiplied by 1 + beta log(1 + position // length).
    query_scaling: tuple[float, int] | None = None
    sinks: bool = False  # each head has a learned logit that joins its softmax
    fused: bool = False  # a checkpoint has Q, K and V as one weight

    @property
    def layer_type(self) -> str:
        return SLIDING if self.window else FULL


@dataclass(frozen=True)
class ShortConvConfig:
    """The settings of LFM2's gated short convolution."""

    kernel_size: int
    bias: bool = False

    layer_type: ClassVar[str] = "conv"


@dataclass(frozen=True)
class DeltaNetConfig:
    """The settings of a Gated DeltaNet, the linear attention of Qwen3.5."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    kernel_size: int  # of its convolution

    layer_type: ClassVar[str] = "linear_attention"


@dataclass(frozen=True)
class MLPConfig:
    """The settings of one layer's MLP."""

    intermediate_size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    fused: bool = False  # a checkpoint has gate and up as one weight


@dataclass(frozen=True)
class MoEConfig:
    """The settings of one layer's mixture of experts, each of which is a gated MLP."""

    num_experts: int
    top_k: int  # the experts that each token is routed to
    intermediate_size: int
    activation: Activation = "silu"
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # of the router's logits
    normalize: bool = True  # the chosen experts' scores, so that they add up to 1
    scale: float = 1.0  # of those scores
    choice_bias: bool = False  # a stored vector is added to the scores, only to choose by them
    hash_routing: bool = False  # a token's id alone chooses, so that no rounding can
    bias: bool = False  # of the router and the experts
    # gpt-oss's activation, with its alpha and its limit. Gate and up are then interleaved.
    clamped_swiglu: tuple[float, float] | None = None
    shared_expert: MLPConfig | None = None  # which every token passes, under a sigmoid gate
    parallel_mlp: MLPConfig | None = None  # Gemma 4's dense MLP beside the experts
    transposed: bool = False  # a checkpoint has each expert's (in_features, out_features)


FeedForwardConfig: TypeAlias = MLPConfig | MoEConfig
MixerConfig: TypeAlias = AttentionConfig | ShortConvConfig | DeltaNetConfig


class LayerConfig(NamedTuple):
    """A layer's token mixer and feed-forward network."""

    mixer: MixerConfig
    mlp: FeedForwardConfig


class PerLayerEmbeddingConfig(NamedTuple):
    """The sizes of Gemma 4's second table, which gives each token an input for every layer."""

    vocab_size: int
    hidden_size: int


class EncoderConfig(NamedTuple):
    """What an encoder has that a decoder lacks, with BERT's defaults."""

    type_vocab_size: int
    first_position: int = 0  # the row of the position embeddings that a sequence starts at
    post_norm: bool = True
    pooling: Pooling = "cls"  # this and the next two are a classifier's
    pooler_activation: str = "tanh"
    pooler_bias: bool = True
    unused: tuple[str, ...] = ()  # how the names of a checkpoint's pretraining heads start


class DropoutConfig(NamedTuple):
    """The probability of dropout at each place in a model."""

    embeddings: float = 0.0
    attention: float = 0.0  # of its weights
    attention_output: float = 0.0
    activation: float = 0.0  # within the MLP
    mlp_output: float = 0.0
    pooler_input: float = 0.0
    classifier: float = 0.0  # of its input


NO_DROPOUT = DropoutConfig()


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture, and how its checkpoint stores it."""

    family: str
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    norm_eps: float  # also LayerNorm's
    tie_embeddings: bool
    layers: tuple[LayerConfig, ...]
    norm: Literal["rms", "rms plus one", "layer", "layer without bias"] = "rms"
    input_norms: bool = True  # this and the next are of the token mixer and of the feed-forward
    output_norms: bool = False
    residual_multiplier: float = 1.0  # of their outputs
    layer_scalars: bool = False  # a stored number multiplies the residual stream after each layer
    overflows_fp16: bool = False  # its activations are known to exceed fp16's range
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    embedding_scale: float = 1.0
    per_layer_embeddings: PerLayerEmbeddingConfig | None = None
    learned_positions: bool = False
    pad_token_id: int | None = None  # its embedding gets no gradient from lookups
    encoder: EncoderConfig | None = None
    dropout: DropoutConfig = NO_DROPOUT
    router_aux_loss_coef: float = 0.0  # the weight of the experts' load balancing loss
    # A model with one of these has no LM head.
    labels: Labels | None = None  # of a classifier or regressor
    sentence: SentenceConfig | None = None  # of an embedding model
    # How a checkpoint stores the weights.
    names: Mapping[str, str] = field(default_factory=dict, hash=False)  # Llama's name: its own
    transposed: bool = False  # linear weights are (in_features, out_features)
    nf4_group: int | None = None  # if in NF4, the blocks in a double-quantization group
    nf4_skipped: tuple[str, ...] = ()  # modules left unquantized, each by a part of its path
    saved_in_nf4: bool = False
    saved_in_fp8: bool = False
    saved_in_mxfp4: bool = False  # the experts

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> list[AttentionConfig]:
        return [mixer for mixer, _ in self.layers if isinstance(mixer, AttentionConfig)]

    @property
    def attention(self) -> AttentionConfig:
        """The first attention layer's settings, or those of no heads if there is none."""
        return next(iter(self.attentions), AttentionConfig(0, 0, 0))

    @property
    def mlp(self) -> FeedForwardConfig:
        """The first layer's feed-forward network."""
        return self.layers[0].mlp

    @property
    def moe(self) -> MoEConfig | None:
        """The first mixture of experts, if any layer has one."""
        return next((x for _, x in self.layers if isinstance(x, MoEConfig)), None)

    @property
    def is_saved_quantized(self) -> bool:
        return self.saved_in_nf4 or self.saved_in_fp8 or self.saved_in_mxfp4

    @property
    def ropes(self) -> list[RopeConfig]:
        return list(dict.fromkeys(x.rotary for x in self.attentions if x.rotary))

    @property
    def is_causal(self) -> bool:
        return all(attention.is_causal for attention in self.attentions)

    @property
    def has_lm_head(self) -> bool:
        return not self.labels and not self.sentence

    @property
    def pooling(self) -> Pooling:
        """How the hidden states of a sequence become one."""
        if self.sentence:
            return self.sentence.pooling
        return self.encoder.pooling if self.encoder else "lasttoken"

    @property
    def has_own_head(self) -> bool:
        """Whether the model has an LM head that is not tied to its embeddings."""
        return self.has_lm_head and not self.tie_embeddings

    @property
    def longrope_thresholds(self) -> set[int]:
        """The sequence lengths beyond which LongRoPE gives every position its long frequencies."""
        return {rope.original_context for rope in self.ropes if rope.long_frequencies}

    @property
    def is_multimodal(self) -> bool:
        """Whether the decoder is the language model of a checkpoint that has other towers."""
        return self.hf_name("model") == LANGUAGE_MODEL

    @property
    def embeddings(self) -> str:
        """The name of the token embeddings' weight."""
        return self.hf_name("model.embed_tokens.weight")

    @property
    def score(self) -> str:
        """The name of the weight of a classifier's last layer."""
        return self.hf_name("score.weight")

    @property
    def base_prefix(self) -> str:
        """How the names of the weights start that are not a head's."""
        return self.hf_name("model.")

    def is_in_nf4(self, layer: str) -> bool:
        """Return whether the linear layer at this path is quantized to NF4."""
        return bool(self.nf4_group) and not any(f".{x}." in f".{layer}." for x in self.nf4_skipped)

    def hf_name(self, name: str) -> str:
        """Translate a Llama weight name or config key into this family's Hugging Face name."""
        return ".".join(self.names.get(word, word) for word in name.split(".")).replace("..", ".")

    def with_mixers(self, mixers: Iterable[MixerConfig]) -> Self:
        pairs = zip(self.layers, mixers, strict=True)
        return replace(self, layers=tuple(x._replace(mixer=mixer) for x, mixer in pairs))

    def with_attention(self, **changes: Any) -> Self:
        """Return a copy with these settings changed in every attention layer."""
        return self.with_mixers(
            replace(x, **changes) if isinstance(x, AttentionConfig) else x for x, _ in self.layers
        )

    def with_moe(self, moe: MoEConfig, is_sparse: Callable[[int], bool] = lambda _: True) -> Self:
        """Return a copy with this mixture in place of the MLP of each layer that `is_sparse`."""
        layers = (x._replace(mlp=moe) if is_sparse(i) else x for i, x in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def with_mlp(self, **changes: Any) -> Self:
        layers = (x._replace(mlp=replace(x.mlp, **changes)) for x in self.layers)
        return replace(self, layers=tuple(layers))
