"""What the decoder needs to know of a model, and a checked reader for config.json."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from engine.data.labels import Labels
from engine.errors import InputError

MOST_LAYERS = 10_000
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Rotary:
    """How queries and keys are turned by their positions."""

    theta: float
    frequencies: tuple[float, ...]  # one for each pair of values, from the start of a head
    gain: float = 1.0
    long_frequencies: tuple[
        float, ...
    ] = ()  # instead, in a sequence longer than `original_context`
    # The scaling that those come from.
    kind: str = field(default="default", compare=False)
    factor: float = field(default=1.0, compare=False)
    original_context: int = field(default=0, compare=False)


class Layer(NamedTuple):
    rotary: Rotary | None
    window: int | None = None  # of attention


@dataclass(frozen=True)
class DecoderConfig:
    """The defaults are Llama's."""

    family: str
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    norm_eps: float
    tied: bool
    blocks: tuple[Layer, ...]
    norm: Literal["rms", "rms plus one", "layer"] = "rms"
    qk_norm: bool = False
    output_norms: bool = False  # on what attention and the MLP add to the stream
    activation: Literal["silu", "gelu"] = "silu"
    gated: bool = True
    overflows_fp16: bool = False  # its activations are known to
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    attention_scale: float | None = None  # by default 1 / sqrt(head_size)
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    embedding_scale: float = 1.0
    learned_positions: bool = False
    padding_id: int | None = None  # whose embedding gets no gradient from being looked up
    labels: Labels | None = None  # that it predicts from a text, instead of the next token
    # How a checkpoint holds it.
    names: Mapping[str, str] = field(default_factory=dict, hash=False)  # words unlike Llama's
    fused: bool = False  # layers that read the same input are one
    transposed: bool = False  # linear layers are (inputs, outputs)
    nf4_group: int | None = None  # blocks to a group of scales, if linear layers are held in NF4
    nf4_skipped: tuple[str, ...] = ()  # modules that are not, each by a part of its path
    saved_in_nf4: bool = False

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def has_own_head(self) -> bool:
        """Whether it has the weight HEAD."""
        return not self.tied and not self.labels

    @property
    def turning_points(self) -> set[int]:
        """LongRoPE turns all of a sequence otherwise once it is longer than one of these."""
        return {x.original_context for x, _ in self.blocks if x and x.long_frequencies}

    @property
    def embeddings(self) -> str:
        """The name of that weight."""
        return self.spelt("model.embed_tokens.weight")

    def is_in_nf4(self, layer: str) -> bool:
        """Whether the linear layer of a block at this path is held in NF4."""
        return bool(self.nf4_group) and not any(f".{x}." in f".{layer}." for x in self.nf4_skipped)

    def spelt(self, name: str) -> str:
        """A name of Llama's, as this family has it."""
        return ".".join(self.names.get(word, word) for word in name.split("."))


@dataclass(frozen=True)
class ConfigFile:
    """Keys of a config.json. One that is null counts as absent."""

    values: Mapping[str, Any]
    path: Path

    def with_defaults(self, **defaults: Any) -> ConfigFile:
        """These do not replace a null, by which a file turns an option off."""
        return ConfigFile(defaults | dict(self.values), self.path)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < 1:
            raise self.error(f"{key} must be a positive whole number, not {json.dumps(value)}")
        if value > most:
            raise self.error(f"{key} can be at most {most:,}, not {value:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {json.dumps(value)}")
        return float(value)

    def flag(self, key: str) -> bool:
        if (value := self.get(key, False)) not in (False, True):
            raise self.error(f"{key} must be true or false, not {json.dumps(value)}")
        return bool(value)

    def each(self, key: str, length: int) -> list[ConfigFile]:
        """A list's items, each as a file that has it under the list's key."""
        items = self.get(key)
        if not isinstance(items, list) or len(items) != length:
            raise self.error(f"{key} must be a list of {length} items")
        return [ConfigFile({key: item}, self.path) for item in items]

    def choice(self, key: str, meanings: Mapping[Any, Any]) -> Any:
        if (value := self.get(key)) not in list(meanings):
            raise self.error(f"the option {key}: {json.dumps(value)} is not supported")
        return meanings[value]

    def section(self, key: str) -> ConfigFile:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(f"{key} must be an object, not {json.dumps(value)}")
        return ConfigFile(value, self.path)

    def require(self, **supported: Any) -> None:
        """Refuse an option set to anything but the one value that the decoder implements."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                raise self.error(f"the option {key}: {json.dumps(self.get(key))} is not supported")

    def error(self, message: str) -> InputError:
        return InputError(message, self.path)
