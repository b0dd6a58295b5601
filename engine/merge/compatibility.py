"""Whether models can be merged at all."""

import json
from collections.abc import Callable, Iterator, Sequence

from engine.errors import InputError
from engine.merge.layout import LAYER
from engine.models.checkpoint import Checkpoint
from engine.models.config import HEAD, DecoderConfig

MUST_AGREE = {
    "family": "architecture",
    "vocabulary": "vocabulary size",
    "width": "hidden size",
    "mlp_width": "intermediate size",
    "heads": "number of attention heads",
    "kv_heads": "number of key and value heads",
    "head_size": "head size",
}
SHOULD_AGREE: dict[str, Callable[[DecoderConfig], object]] = {
    "RoPE settings": lambda config: {layer.rotary for layer in config.blocks},
    "attention windows": lambda config: {layer.window for layer in config.blocks},
    "norm epsilons": lambda config: config.norm_eps,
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


def doubts(models: Sequence[Checkpoint]) -> Iterator[str]:
    first, *others = models
    for other in others:
        for meaning, setting in SHOULD_AGREE.items():
            if setting(first.config) != setting(other.config):
                yield f"the {meaning} of {first.name} and {other.name} differ; the first's are kept"


def _tokens(model: Checkpoint) -> dict[int, str]:
    return model.encoder().tokenizer.texts()
