"""Parsing PEFT's adapter_config.json into LoRA settings."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from engine.errors import InputError
from engine.formats.peft_parameters import is_named
from engine.nn.linear import HEAD_MODULES
from engine.nn.lora import A_SUFFIX, EMBEDDING_A, TOKEN_ROWS, LoraConfig
from engine.patterns import group_count

# Keys that are read, or whose value cannot change what a trained adapter computes.
UNDERSTOOD = {
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"),
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    *("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices"),
    *("fan_in_fan_out", "target_parameters"),
}
# PEFT's other keys, each a feature that would be lost. Like PEFT, we ignore unknown keys.
UNSUPPORTED = {
    *("lora_bias", "layer_replication", "ensure_weight_tying"),
    *("use_qalora", "use_bdlora", "alora_invocation_tokens", "megatron_config", "loftq_config"),
    *("corda_config", "astra_config", "lora_ga_config", "velora_config", "monteclora_config"),
    *("arrow_config", "kasa_config"),
}
ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION", None),
    "bias": ("none", "all", "lora_only", None),
    # The other initializations alter the base model.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", None),
}


def lora_config(config: Mapping[str, Any], names: Collection[str]) -> LoraConfig:
    """Build an adapter's LoRA settings from its PEFT config and its tensors' names."""
    for key, value in {"peft_type": None, **config}.items():
        if value not in ACCEPTED.get(key, (value,)) or (value and key in UNSUPPORTED):
            raise InputError(f"the adapter option {key}: {json.dumps(value)} is not supported")
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    if not _is_rank(rank) or not _is_alpha(alpha):
        raise InputError("r and lora_alpha must be positive numbers")
    saved = names_in(config, "modules_to_save")

    def layers(*suffixes: str) -> tuple[str, ...]:
        return tuple(x.removesuffix(end) for x in names for end in suffixes if x.endswith(end))

    trains_biases = config.get("bias") in ("all", "lora_only")
    return LoraConfig(
        rank,
        alpha,
        layers(A_SUFFIX, EMBEDDING_A),
        rslora=bool(config.get("use_rslora")),
        dora=bool(config.get("use_dora")),
        rank_pattern=_patterns(config, "rank_pattern", _is_rank),
        alpha_pattern=_patterns(config, "alpha_pattern", _is_alpha),
        saved=tuple(name for name in saved if name not in HEAD_MODULES),
        biases=tuple(x for x in names if x.endswith(".bias") and trains_biases),
        token_rows={embedding: _token_ids(config, embedding) for embedding in layers(TOKEN_ROWS)},
    )


def names_in(config: Mapping[str, Any], key: str) -> list[str]:
    names = config.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{key} must be a list of names")
    return names


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _patterns(config: Mapping[str, Any], key: str, is_valid: Callable[[Any], bool]) -> Any:
    patterns = config.get(key) or {}
    if not isinstance(patterns, dict) or not all(map(is_valid, patterns.values())):
        raise InputError(f"{key} must give a positive number for each pattern")
    for pattern in patterns:
        group_count(pattern)
    return patterns


def _token_ids(config: Mapping[str, Any], embedding: str) -> tuple[int, ...]:
    ids: Any = config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((x for name, x in ids.items() if is_named(embedding, [name])), None)
    is_list = isinstance(ids, list) and all(type(x) is int and x >= 0 for x in ids)
    if not is_list or not 0 < len(ids) == len(set(ids)):
        raise InputError(f"trainable_token_indices must list the tokens of {embedding}, each once")
    return tuple(ids)
