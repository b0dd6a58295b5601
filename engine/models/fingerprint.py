"""What an adapter notes of its base model, so that a changed base is noticed."""

import hashlib
from typing import Any

from engine.formats.digests import first_rows_digest, weights_digest
from engine.formats.huggingface import ModelFiles
from engine.models.config import DecoderConfig

PARTS = {"config": "RoPE or another setting in its config.json", "weights": "its weights"}


def fingerprint(files: ModelFiles, config: DecoderConfig) -> dict[str, str]:
    return {"config": _config_digest(config), "weights": weights_digest(files)}


def change_since(noted: Any, files: ModelFiles, config: DecoderConfig) -> str | None:
    """Name what has changed in a model since a fingerprint of it was noted, if anything has."""
    if noted is None:
        return None
    if not isinstance(noted, dict):  # format 1
        return None if noted == first_rows_digest(files) else PARTS["weights"]
    now = fingerprint(files, config)
    return next((text for part, text in PARTS.items() if noted.get(part) != now[part]), None)


def _config_digest(config: DecoderConfig) -> str:
    """A digest of the settings that change what given weights compute, however they are spelt.

    Adapters store it, so these values and their order must stay as they are.
    """
    numbers = [
        *(config.heads, config.kv_heads, config.norm_eps, config.embedding_scale),
        *(config.attention_scale or 0, config.attention_cap, config.logit_cap),
    ]
    for rotary, window in config.blocks:
        numbers += [window or 0]
        if rotary:
            numbers += [rotary.gain, *rotary.frequencies, *rotary.long_frequencies]
    numbers += sorted(config.turning_points)
    # To six digits, as a power's last bits differ between machines.
    words = [config.norm, config.activation, *(f"{number:.6g}" for number in numbers)]
    return hashlib.sha256(" ".join(words).encode()).hexdigest()
