"""The decoder's configuration, and a validating reader for config.json."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from engine.data.labels import Labels
from engine.errors import InputError

MAX_LAYERS = 10_000
HEAD = "lm_head.weight"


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


class LayerConfig(NamedTuple):
    """The attention settings that can differ from one decoder layer to the next."""

    rotary: RopeConfig | None
    window: int | None = None


@dataclass(frozen=True)
class DecoderConfig:
    """A decoder's architecture, named as in config.json where possible, with Llama's defaults."""

    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    norm_eps: float  # also LayerNorm's
    tie_embeddings: bool
    layers: tuple[LayerConfig, ...]
    norm: Literal["rms", "rms plus one", "layer"] = "rms"
    qk_norm: bool = False
    output_norms: bool = False  # on the outputs of attention and the MLP, as in Gemma
    activation: Literal["silu", "gelu"] = "silu"
    gated: bool = True
    overflows_fp16: bool = False  # its activations are known to exceed fp16's range
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float | None = None  # by default 1 / sqrt(head_dim)
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
    embedding_scale: float = 1.0
    learned_positions: bool = False
    pad_token_id: int | None = None  # its embedding gets no gradient from lookups
    labels: Labels | None = None  # of a classifier or regressor, which has no LM head
    # How a checkpoint stores the weights.
    names: Mapping[str, str] = field(default_factory=dict, hash=False)  # Llama's name: its own
    fused: bool = False  # Q, K and V are one weight, as are gate and up
    transposed: bool = False  # linear weights are (in_features, out_features)
    nf4_group: int | None = None  # if in NF4, the blocks in a double-quantization group
    nf4_skipped: tuple[str, ...] = ()  # modules left unquantized, each by a part of its path
    saved_in_nf4: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def has_own_head(self) -> bool:
        """Whether the model has an LM head that is not tied to its embeddings."""
        return not self.tie_embeddings and not self.labels

    @property
    def longrope_thresholds(self) -> set[int]:
        """The sequence lengths beyond which LongRoPE gives every position its long frequencies."""
        return {x.original_context for x, _ in self.layers if x and x.long_frequencies}

    @property
    def embeddings(self) -> str:
        """The name of the token embeddings' weight."""
        return self.hf_name("model.embed_tokens.weight")

    def is_in_nf4(self, layer: str) -> bool:
        """Return whether the linear layer at this path is quantized to NF4."""
        return bool(self.nf4_group) and not any(f".{x}." in f".{layer}." for x in self.nf4_skipped)

    def hf_name(self, name: str) -> str:
        """Translate a Llama weight name or config key into this family's Hugging Face name."""
        return ".".join(self.names.get(word, word) for word in name.split("."))


@dataclass(frozen=True)
class HFConfig:
    """The keys of a config.json, with validating getters. A null value counts as absent."""

    values: Mapping[str, Any]
    path: Path

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with defaults for missing keys. A null stays: it turns an option off."""
        return replace(self, values=defaults | dict(self.values))

    def with_values(self, **values: Any) -> Self:
        return replace(self, values={**self.values, **values})

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def get_int(self, key: str, default: int | None = None, limit: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self.error(f"{key} must be a positive integer, not {json.dumps(value)}")
        if value > limit:
            raise self.error(f"{key} can be at most {limit:,}, not {value:,}")
        return value

    def get_float(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {json.dumps(value)}")
        return float(value)

    def get_bool(self, key: str) -> bool:
        if (value := self.get(key, False)) not in (False, True):
            raise self.error(f"{key} must be true or false, not {json.dumps(value)}")
        return bool(value)

    def get_list(self, key: str, length: int) -> list[Self]:
        """Return a list's items, each as a config that holds the item under the list's key."""
        items = self.get(key)
        if not isinstance(items, list) or len(items) != length:
            raise self.error(f"{key} must be a list of {length} items")
        return [replace(self, values={key: item}) for item in items]

    def get_choice(self, key: str, choices: Mapping[Any, Any]) -> Any:
        if (value := self.get(key)) not in list(choices):
            raise self.error(f"the option {key}: {json.dumps(value)} is not supported")
        return choices[value]

    def section(self, key: str) -> Self:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(f"{key} must be an object, not {json.dumps(value)}")
        return replace(self, values=value)

    def require(self, **supported: Any) -> None:
        """Refuse an option set to anything but the one value that the decoder implements."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.error(f"the option {key}: {json.dumps(self.get(key))} is not supported")

    def error(self, message: str) -> InputError:
        return InputError(message, self.path)
