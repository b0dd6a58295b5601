"""The rotary frequencies that a config.json describes, in the layout of transformers 4 or 5."""

import numpy as np

from engine.graph.dtypes import HostArray
from engine.models.config import ConfigFile


def _section(config: ConfigFile) -> ConfigFile:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def rope_theta(config: ConfigFile) -> float:
    return _section(config).number("rope_theta", config.number("rope_theta", 10_000))


def unscaled_frequencies(theta: float, head_size: int) -> HostArray:
    return theta ** -(np.arange(0, head_size, 2) / head_size)


def rope_frequencies(config: ConfigFile, head_size: int) -> tuple[float, ...]:
    rope = _section(config)
    for section in (config, rope):
        section.require(partial_rotary_factor=1.0)
    frequencies = unscaled_frequencies(rope_theta(config), head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            # Waves that turn often within the original context are kept; slow ones are stretched.
            turns = frequencies * rope.count("original_max_position_embeddings") / (2 * np.pi)
            bounds = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            frequencies *= np.interp(turns, bounds, (1 / rope.number("factor"), 1))
        case other:
            raise config.error(f"RoPE scaling of type '{other}' is not supported")
    return tuple(frequencies.tolist())
