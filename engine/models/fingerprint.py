"""Digests of a base model, which an adapter records so that a changed base is detected."""

import hashlib
from typing import Any

from engine.formats.digests import first_rows_digest, weights_digest
from engine.formats.huggingface import ModelFiles
from engine.models.config import ModelConfig

PARTS = {"config": "RoPE or another setting in its config.json", "weights": "its weights"}


def fingerprint(files: ModelFiles, config: ModelConfig) -> dict[str, str]:
    return {"config": _config_digest(config), "weights": weights_digest(files)}


def change_since(recorded: Any, files: ModelFiles, config: ModelConfig) -> str | None:
    """Return the part of a model that differs from its recorded fingerprint, or None."""
    if recorded is None:
        return None
    if not isinstance(recorded, dict):  # format 1
        return None if recorded == first_rows_digest(files) else PARTS["weights"]
    current = fingerprint(files, config)
    return next((text for key, text in PARTS.items() if recorded.get(key) != current[key]), None)


def _config_digest(config: ModelConfig) -> str:
    """Hash the settings that affect what given weights compute, however config.json puts them.

    Adapters store the digest, so these values and their order must stay as they are.
    """
    first = config.attention
    numbers = [
        *(first.num_heads, first.num_kv_heads, config.norm_eps),
        *(config.embedding_scale, first.scale or 0, first.softcap, config.logit_softcap),
    ]
    for layer in config.attentions:
        numbers += [layer.window or 0]
        if rope := layer.rotary:
            numbers += [rope.attention_factor, *rope.frequencies, *rope.long_frequencies]
        numbers += [*(layer.query_scaling or ()), *[-1] * layer.shares_kv]
        numbers += [] if layer.is_causal else [-2]
    numbers += sorted(config.longrope_thresholds)
    if (multipliers := [config.residual_multiplier, config.logit_scale]) != [1, 1]:
        numbers += multipliers
    if moe := config.moe:
        numbers += [moe.top_k, moe.normalize, moe.scale, *(moe.clamped_swiglu or ())]
    # To six digits, as a power's last bits differ between machines.
    words = [config.norm, config.mlp.activation, *(f"{number:.6g}" for number in numbers)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()
