"""Whether models can be merged at all."""

import json
import re
from collections.abc import Callable, Sequence

from engine.errors import InputError
from engine.models.checkpoint import Checkpoint
from engine.models.config import HEAD, DecoderConfig, Rotary

LAYER = re.compile(r"(?<=\.)\d+(?=\.)")  # its number, in a tensor's name

MUST_AGREE = {
    "family": "architecture",
    "vocabulary": "vocabulary size",
    "width": "hidden size",
    "mlp_width": "intermediate size",
    "heads": "number of attention heads",
    "kv_heads": "number of key and value heads",
    "head_size": "head size",
}
# What changes the meaning of the weights without changing their shapes, besides each layer's own.
SETTINGS: dict[str, Callable[[DecoderConfig], object]] = {
    "norm epsilon": lambda config: config.norm_eps,
    "activation function": lambda config: config.activation,
    "attention scale": lambda config: config.attention_scale,
    "soft cap of attention": lambda config: config.attention_cap,
    "soft cap of the logits": lambda config: config.logit_cap,
    "LongRoPE threshold": lambda config: max(config.turning_points, default=None),
}


def require_alike(models: Sequence[Checkpoint]) -> None:
    first, *others = models
    for other in others:
        for field, meaning in MUST_AGREE.items():
            require_equal(meaning, first, other, field)
        if first.config.labels != other.config.labels:
            raise InputError(f"{first.name} and {other.name} do not predict the same labels")
        if first.config.learned_positions:
            require_equal("number of positions", first, other, "context")
        names = [{LAYER.sub("0", name) for name in x.shapes()} - {HEAD} for x in (first, other)]
        if odd := names[0] ^ names[1]:
            raise InputError(f"only one of {first.name} and {other.name} has the weight {min(odd)}")
    first, *others = [model for model in models if model.tokenizer.file.exists()] or [first]
    for other in others:
        if first.tokenizer.definition == other.tokenizer.definition:
            continue
        ours, theirs = _tokens(first), _tokens(other)
        if differing := {number for number, _ in ours.items() ^ theirs.items()}:
            token = min(differing)
            a, b = (json.dumps(x.get(token), ensure_ascii=False) for x in (ours, theirs))
            raise InputError(
                f"the vocabularies differ in {len(differing):,} of their tokens: "
                f"token {token} is {a} in {first.name} and {b} in {other.name}"
            )


def require_equal(meaning: str, first: Checkpoint, other: Checkpoint, field: str) -> None:
    a, b = getattr(first.config, field), getattr(other.config, field)
    if a != b:
        raise InputError(
            f"the shapes differ: the {meaning} is {a} in {first.name} and {b} in {other.name}"
        )


def disagreement(models: Sequence[Checkpoint]) -> str | None:
    """The first setting that makes the weights of two of the models mean different things."""
    first, *others = models
    for other in others:
        ours, theirs = first.config, other.config
        settings: list[tuple[str, object, object]] = []
        for number, (a, b) in enumerate(zip(ours.blocks, theirs.blocks, strict=False)):
            settings.append((f"RoPE of layer {number}", a.rotary, b.rotary))
            settings.append((f"attention window of layer {number}", a.window, b.window))
        settings += [(meaning, get(ours), get(theirs)) for meaning, get in SETTINGS.items()]
        for meaning, *values in settings:
            if values[0] != values[1]:
                one, two = map(_described, values)
                two = "scaled otherwise" if one == two else two
                return f"the {meaning} is {one} in {first.name} and {two} in {other.name}"
    return None


def _described(setting: object) -> str:
    if not isinstance(setting, Rotary):
        return str(setting or "none")
    scaling = f" with {setting.kind} scaling by {setting.factor:g}" * (setting.kind != "default")
    return f"theta {setting.theta:.10g}{scaling}"


def _tokens(model: Checkpoint) -> dict[int, str]:
    return model.encoder().tokenizer.texts()
