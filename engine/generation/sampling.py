"""Choosing the next token from a model's logits."""

from collections.abc import Collection, Sequence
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
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    vocab_size: int | None = None  # if the model has more logits, they are padding


def sample_token(
    logits: HostArray, ids: Sequence[int], params: SamplingParams, rng: np.random.Generator
) -> int:
    """Choose the token that follows `ids`."""
    logits = logits[: params.vocab_size]
    if not np.isfinite(logits.max()):
        message = "the model's output is not finite; its weights are damaged, or overflow fp16"
        raise RunError(message)
    if (penalty := params.repetition_penalty) != 1:
        seen, logits = logits[ids], logits.copy()
        logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
    if not params.temperature:
        return int(logits.argmax())
    cumulative = np.cumsum(token_weights(logits, params), dtype=np.float64)
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], "right"))


def token_weights(logits: HostArray, params: SamplingParams) -> HostArray:
    """Return unnormalized probabilities, after the temperature, top-k and top-p in that order."""
    with np.errstate(over="ignore"):
        scaled = (logits - logits.max()) / max(params.temperature, np.finfo(np.float32).tiny)
    weights: HostArray = np.exp(scaled)
    if params.top_k and params.top_k < len(weights):
        weights[logits < np.partition(logits, -params.top_k)[-params.top_k]] = 0
    if params.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = np.cumsum(descending, dtype=np.float64)
        weights[weights < descending[mass.searchsorted(params.top_p * mass[-1])]] = 0
    return weights
