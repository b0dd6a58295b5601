"""Checks that models are compatible enough to be merged."""

import json
import re
from collections.abc import Callable, Sequence
from operator import attrgetter

from engine.errors import InputError
from engine.formats.sentence_transformers import PROJECTIONS
from engine.models.config import HEAD, AttentionConfig, ModelConfig, RopeConfig
from engine.models.pretrained import PretrainedModel

LAYER = re.compile(rf"(?<=\.)(?<!{PROJECTIONS})\d+(?=\.)")  # the layer index in a tensor's name

SHAPE_FIELDS = {
    "family": "architecture",
    "vocab_size": "vocabulary size",
    "hidden_size": "hidden size",
    "mlp.intermediate_size": "intermediate size",
    "attention.num_heads": "number of attention heads",
    "attention.num_kv_heads": "number of key and value heads",
    "attention.head_dim": "head size",
}
# Model-wide settings that change what the weights compute without changing their shapes.
SETTINGS: dict[str, Callable[[ModelConfig], object]] = {
    "norm epsilon": lambda config: config.norm_eps,
    "activation function": lambda config: config.mlp.activation,
    "routing": lambda config: (
        config.moe and (config.moe.top_k, config.moe.normalize, config.moe.scale)
    ),
    "attention mask": lambda config: "causal" if config.is_causal else "bidirectional",
    "attention scale": lambda config: config.attention.scale,
    "attention softcap": lambda config: config.attention.softcap,
    "scaling of queries": lambda config: config.attention.query_scaling,
    "embedding multiplier": lambda config: config.embedding_scale,
    "residual multiplier": lambda config: config.residual_multiplier,
    "logit scale": lambda config: config.logit_scale,
    "logit softcap": lambda config: config.logit_softcap,
    "LongRoPE threshold": lambda config: max(config.longrope_thresholds, default=None),
}


def require_alike(models: Sequence[PretrainedModel]) -> None:
    """Raise InputError unless the models have the same shapes, labels and vocabulary."""
    first, *others = models
    for other in others:
        for field, label in SHAPE_FIELDS.items():
            require_equal(label, first, other, field)
        if first.config.labels != other.config.labels:
            raise InputError(f"{first.name} and {other.name} do not predict the same labels")
        if first.config.pooling != other.config.pooling:
            raise InputError(f"{first.name} and {other.name} do not pool their tokens alike")
        if first.config.learned_positions:
            require_equal("number of positions", first, other, "max_position_embeddings")
        if first.config.moe and other.config.moe:
            require_equal("number of experts", first, other, "moe.num_experts")
        names = [{LAYER.sub("0", name) for name in x.shapes()} - {HEAD} for x in (first, other)]
        if xor := names[0] ^ names[1]:
            raise InputError(f"only one of {first.name} and {other.name} has the weight {min(xor)}")
    first, *others = [model for model in models if model.tokenizer.file.exists()] or [first]
    for other in others:
        if first.tokenizer.definition == other.tokenizer.definition:
            continue
        ours, theirs = (x.example_tokenizer().raw.texts() for x in (first, other))
        if differing := {number for number, _ in ours.items() ^ theirs.items()}:
            token = min(differing)
            a, b = (json.dumps(x.get(token), ensure_ascii=False) for x in (ours, theirs))
            problem = f"the vocabularies differ in {len(differing):,} of their tokens"
            example = f"token {token} is {a} in {first.name} and {b} in {other.name}"
            raise InputError(f"{problem}: {example}")


def require_equal(label: str, first: PretrainedModel, other: PretrainedModel, field: str) -> None:
    a, b = map(attrgetter(field), (first.config, other.config))
    if a != b:
        values = f"{a} in {first.name} and {b} in {other.name}"
        raise InputError(f"the shapes differ: the {label} is {values}")


def disagreement(models: Sequence[PretrainedModel]) -> str | None:
    """Describe the first config setting on which models of equal shapes differ, if any."""
    first, *others = models
    for other in others:
        ours, theirs = first.config, other.config
        settings: list[tuple[str, object, object]] = []
        for i, ((a, _), (b, _)) in enumerate(zip(ours.layers, theirs.layers, strict=False)):
            if isinstance(a, AttentionConfig) and isinstance(b, AttentionConfig):
                settings.append((f"RoPE of layer {i}", a.rotary, b.rotary))
                settings.append((f"attention window of layer {i}", a.window, b.window))
        settings += [(label, get(ours), get(theirs)) for label, get in SETTINGS.items()]
        for label, *values in settings:
            if values[0] != values[1]:
                one, two = map(_describe, values)
                two = "scaled differently" if one == two else two
                return f"the {label} is {one} in {first.name} and {two} in {other.name}"
    return None


def _describe(setting: object) -> str:
    if not isinstance(setting, RopeConfig):
        return str(setting or "none")
    scaling = f" with {setting.kind} scaling by {setting.factor:g}"
    return f"theta {setting.theta:.10g}" + scaling * (setting.kind != "default")
