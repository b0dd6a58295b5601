"""PEFT's `target_parameters`, by which it adapts experts, and routers that are no nn.Linear.

No key of an experts' adapter names its parameter. PEFT wraps the module once for each, in the
module's own order, so of two the first is under `base_layer`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from engine.errors import InputError
from engine.nn.lora import LoraConfig

EXPERT_PARTS = ("gate_up_proj", "down_proj")
EXPERT_LAYER = re.compile(rf"(.*\.experts)\.({'|'.join(EXPERT_PARTS)})")
EXPERT_KEY = re.compile(r"(.*\.experts)(\.base_layer)?(\.lora_[AB]\..*)")
ROUTERS = (".gate", ".router")

T = TypeVar("T")


def parameter_of(layer: str) -> str | None:
    """Return the parameter by which PEFT adapts a layer, or None if it takes it as a module."""
    if layer.endswith(ROUTERS):
        return f"{layer}.weight"
    return layer if EXPERT_LAYER.fullmatch(layer) else None


def is_named(path: str, targets: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{target}") for target in targets)


def with_part(key: str, target_parameters: Collection[str]) -> str:
    """Return an experts' key with the name of its parameter, and any other key as it is."""
    if not (match := EXPERT_KEY.fullmatch(key)):
        return key
    module, is_inner, factor = match.groups()
    parts = [x for x in EXPERT_PARTS if is_named(f"{module}.{x}", target_parameters)]
    if len(parts) <= bool(is_inner):
        raise InputError(f"target_parameters does not say which parameter {key} is for")
    return f"{module}.{parts[0 if is_inner else -1]}{factor}"


def wrapper_of(layer: str, adapted: Collection[str]) -> str:
    """Return the path at which PEFT has a layer's adapter, among the `adapted` layers."""
    if not (match := EXPERT_LAYER.fullmatch(layer)):
        return layer
    module, part = match.groups()
    is_inner = part == EXPERT_PARTS[0] and f"{module}.{EXPERT_PARTS[1]}" in adapted
    return module + ".base_layer" * is_inner


def with_router_patterns(settings: LoraConfig, old: str, new: str) -> LoraConfig:
    """Restate each router's rank and alpha for its path with the suffix `new` in place of `old`.

    PEFT matches its patterns against a router's parameter, and we against the layer.
    """
    routers = [x for x in settings.targets if x.endswith(ROUTERS)]

    def restated(patterns: Mapping[str, T], value_of: Callable[[str], T]) -> dict[str, T]:
        differing = (x for x in routers if value_of(x + old) != value_of(x + new))
        return {**{re.escape(x + new): value_of(x + old) for x in differing}, **patterns}

    ranks = restated(settings.rank_pattern, settings.rank_of)
    alphas = restated(settings.alpha_pattern, settings.alpha_of)
    return replace(settings, rank_pattern=ranks, alpha_pattern=alphas)
