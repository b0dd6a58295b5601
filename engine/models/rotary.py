"""The rotary embedding that a config.json describes, in the layout of transformers 4 or 5."""

import math

import numpy as np

from engine.graph.dtypes import HostArray
from engine.models.config import ConfigFile, Rotary

ORIGINAL = "original_max_position_embeddings"


def rope_section(config: ConfigFile) -> ConfigFile:
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return section.with_defaults(
        rope_type=section.get("type", "default"),
        rope_theta=config.get("rope_theta", 10_000),
        partial_rotary_factor=config.get("partial_rotary_factor"),
    )


def unscaled_frequencies(theta: float, size: int) -> HostArray:
    return theta ** -(np.arange(0, size, 2) / size)


def read_rotary(config: ConfigFile, rope: ConfigFile, size: int) -> Rotary:
    """For the first `size` values of a head."""
    if size % 2 or not size:
        raise config.error(f"RoPE turns pairs of values, so the head size must be even, not {size}")
    kind, theta = rope.get("rope_type", "default"), rope.number("rope_theta")
    plain, context = unscaled_frequencies(theta, size), config.count("max_position_embeddings")
    original = config.count(ORIGINAL, rope.count(ORIGINAL, context))
    stretched = kind in ("yarn", "longrope")
    factor = (
        1.0
        if kind == "default"
        else rope.number("factor", context / original if stretched else None)
    )
    gain, long = 1.0, plain[:0]
    match kind:
        case "default" | "linear":
            frequencies = plain / factor
        case "llama3":
            # Waves that turn often within the original context are kept; slow ones are stretched.
            bounds = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            frequencies = plain * np.interp(plain * original / math.tau, bounds, (1 / factor, 1))
        case "yarn":
            bounds = _yarn_bounds(rope, theta, size, original)
            frequencies = plain * np.interp(np.arange(len(plain)), bounds, (1, 1 / factor))
            gain = rope.number("attention_factor", _yarn_gain(rope, factor))
        case "longrope":
            frequencies, long = (
                plain / [x.number(key) for x in rope.each(key, len(plain))]
                for key in ("short_factor", "long_factor")
            )
            growth = math.log(max(factor, 1)) / math.log(max(original, 2))
            gain = rope.number("attention_factor", math.sqrt(1 + growth))
        case _:
            raise config.error(f"RoPE scaling of type '{kind}' is not supported")
    return Rotary(
        theta, tuple(frequencies.tolist()), gain, tuple(long.tolist()), kind, factor, original
    )


def _yarn_bounds(rope: ConfigFile, theta: float, size: int, original: int) -> tuple[float, float]:
    """The same idea, but by a pair's number: those that make `beta_fast` and `beta_slow` turns."""
    if theta <= 1:
        raise rope.error("rope_theta must be more than 1")
    fast, slow = (
        size / 2 * math.log(original / (math.tau * rope.number(key, turns)), theta)
        for key, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    return max(fast, 0), max(min(slow, size - 1), max(fast, 0) + 1e-3)


def _yarn_gain(rope: ConfigFile, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
