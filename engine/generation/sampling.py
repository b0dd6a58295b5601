"""Choosing the next token from a model's logits."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from engine.errors import RunError
from engine.graph.dtypes import HostArray


@dataclass(frozen=True)
class SamplingParams:
    """The options of a generation request. A temperature of 0 means greedy decoding."""

    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 0.0
    seed: int = 0
    share_prefixes: bool = True


def sample_token(logits: HostArray, temperature: float, rng: np.random.Generator) -> int:
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        message = "the model's output is not finite; its weights are damaged, or overflow fp16"
        raise RunError(message)
    if not temperature:
        return token
    with np.errstate(over="ignore"):
        scaled = (logits - logits[token]) / max(temperature, np.finfo(np.float32).tiny)
    cumulative = np.cumsum(np.exp(scaled), dtype=np.float64)
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], "right"))
