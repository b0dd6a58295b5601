"""Reading RoPE's parameters from a config.json, in the layout of transformers 4 or 5."""

import math

import numpy as np

from engine.graph.dtypes import HostArray
from engine.models.config import RopeConfig
from engine.models.hf_config import HFConfig

ORIGINAL_CONTEXT = "original_max_position_embeddings"


def rope_section(config: HFConfig) -> HFConfig:
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return section.with_defaults(
        rope_type=section.get("type", "default"),
        rope_theta=config.get("rope_theta", 10_000),
        partial_rotary_factor=config.get("partial_rotary_factor"),
    )


def default_inv_freq(theta: float, dim: int) -> HostArray:
    return theta ** -(np.arange(0, dim, 2) / dim)


def read_rope(config: HFConfig, rope: HFConfig, dim: int) -> RopeConfig:
    """Compute the RoPE frequencies for the first `dim` values of each head."""
    if dim % 2 or not dim:
        raise config.error(f"RoPE needs an even head size, not {dim}")
    kind, theta = rope.get("rope_type", "default"), rope.get_float("rope_theta")
    base, context = default_inv_freq(theta, dim), config.get_int("max_position_embeddings")
    original = config.get_int(ORIGINAL_CONTEXT, rope.get_int(ORIGINAL_CONTEXT, context))
    by_context = context / original
    default_factor = {"yarn": by_context, "longrope": by_context, "proportional": 1}.get(str(kind))
    factor = 1.0 if kind == "default" else rope.get_float("factor", default_factor)
    scale, long = 1.0, base[:0]
    match kind:
        case "default" | "linear":
            inv_freq = base / factor
        case "proportional":  # the frequencies of the whole head, of which the lowest are zero
            turning = int(rope.get_float("partial_rotary_factor", 1) * dim // 2)
            inv_freq = np.where(np.arange(len(base)) < turning, base / factor, 0)
        case "llama3":
            # High frequencies are kept, low ones are divided by `factor`, and the rest blend.
            bounds = rope.get_float("low_freq_factor"), rope.get_float("high_freq_factor")
            inv_freq = base * np.interp(base * original / math.tau, bounds, (1 / factor, 1))
        case "yarn":
            bounds = _yarn_bounds(rope, theta, dim, original)
            inv_freq = base * np.interp(np.arange(len(base)), bounds, (1, 1 / factor))
            scale = rope.get_float("attention_factor", _yarn_mscale(rope, factor))
        case "longrope":
            inv_freq, long = (
                base / [x.get_float(key) for x in rope.get_list(key, len(base))]
                for key in ("short_factor", "long_factor")
            )
            growth = math.log(max(factor, 1)) / math.log(max(original, 2))
            scale = rope.get_float("attention_factor", math.sqrt(1 + growth))
        case _:
            raise config.error(f"RoPE scaling of type '{kind}' is not supported")
    short_freq, long_freq = tuple(inv_freq.tolist()), tuple(long.tolist())
    return RopeConfig(theta, short_freq, scale, long_freq, kind, factor, original)


def _yarn_bounds(rope: HFConfig, theta: float, dim: int, original: int) -> tuple[float, float]:
    """Return the pairs that rotate `beta_fast` and `beta_slow` times in the original context."""
    if theta <= 1:
        raise rope.error("rope_theta must be more than 1")
    fast, slow = (
        dim / 2 * math.log(original / (math.tau * rope.get_float(key, rotations)), theta)
        for key, rotations in (("beta_fast", 32), ("beta_slow", 1))
    )
    if rope.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    return max(fast, 0), max(min(slow, dim - 1), max(fast, 0) + 1e-3)


def _yarn_mscale(rope: HFConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        mscale, all_dim = rope.get_float("mscale"), rope.get_float("mscale_all_dim")
        return (1 + growth * mscale) / (1 + growth * all_dim)
    return 1 + growth
