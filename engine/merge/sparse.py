"""The merge methods that add task vectors to a base: task arithmetic, TIES and DARE."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from engine.formats.weights import chunk_bounds
from engine.graph.dtypes import HostArray
from engine.graph.shapes import volume
from engine.graph.tensor import Tensor
from engine.merge.operands import Operands, add_all, task_vectors, unbind
from engine.ops.constants import arange
from engine.ops.elementwise import NOISE_RANGE, apply, where

MIN_NORM = 1e-7  # a task vector with a smaller norm is not rescaled
MaskFn = Callable[[Tensor, Tensor, Tensor], Tensor]  # (delta, threshold, key) to the kept entries


class Sparsifier(NamedTuple):
    """A rule for which entries of each model's task vector are kept."""

    mask: MaskFn
    thresholds: HostArray  # for each model: a magnitude in TIES, a density in DARE
    keys: HostArray  # (chunks, models) integers: where ties end in TIES, a random key in DARE


def _positions(delta: Tensor) -> Tensor:
    return arange(volume(delta.shape)[0]).reshape(*delta.shape)


def _magnitude_mask(delta: Tensor, threshold: Tensor, end: Tensor) -> Tensor:
    """Keep magnitudes above `threshold`, and those equal to it at positions before `end`."""
    magnitude = abs(delta)
    return where(magnitude == threshold, _positions(delta) < end, magnitude > threshold)


def _bernoulli_mask(delta: Tensor, density: Tensor, key: Tensor) -> Tensor:
    return apply("noise", key, _positions(delta), 0) < density * NOISE_RANGE


def _magnitudes(base: Tensor, model: Tensor) -> list[Tensor]:
    return [abs(*task_vectors(base, [model]))]


def by_magnitude(operands: Operands) -> Sparsifier:
    """Keep the largest `density` of each task vector, as TIES does. Earlier entries win ties."""
    cutoffs = [_cutoff(operands, i, x) for i, x in enumerate(operands.per_model("density"), 1)]
    thresholds, ends = map(np.array, zip(*cutoffs, strict=True))
    width = operands.result.size // operands.result.shape[0]
    bounds = chunk_bounds(operands.result.shape)
    keys = [np.clip(ends, start * width, stop * width) - start * width for start, stop in bounds]
    return Sparsifier(_magnitude_mask, thresholds, np.array(keys))


def _cutoff(operands: Operands, model: int, density: float) -> tuple[float, int]:
    """Return the smallest magnitude that is kept, and the position after its last kept entry."""

    def chunks() -> Iterator[HostArray]:
        return (operands.on_device(_magnitudes, *x)[0].ravel() for x in operands.chunks(0, model))

    count = operands.result.size
    if density in (0, 1):
        return (0 if density else np.inf), count
    kept, magnitudes, start = max(1, int(density * count)), np.empty(count, np.float32), 0
    for chunk in chunks():
        magnitudes[start : start + len(chunk)] = chunk
        start += len(chunk)
    magnitudes.partition(count - kept)
    threshold = magnitudes[count - kept]
    ties, start = np.count_nonzero(magnitudes[count - kept :] == threshold), 0
    if threshold and magnitudes[: count - kept].max(initial=0) == threshold:
        for chunk in chunks():
            if len(equals := np.flatnonzero(chunk == threshold)) >= ties:
                return threshold, start + equals[ties - 1] + 1
            ties, start = ties - len(equals), start + len(chunk)
    return threshold, count


def at_random(operands: Operands) -> Sparsifier:
    """Keep entries with probability `density`, as DARE does, by a hash that all devices share."""
    shape = (len(list(chunk_bounds(operands.result.shape))), len(operands.model_params))
    keys = operands.rng.integers(2**31, size=shape)
    return Sparsifier(_bernoulli_mask, operands.per_model("density"), keys)


def _sparsified(
    thresholds: Tensor, keys: Tensor, base: Tensor, *models: Tensor, mask: MaskFn | None
) -> list[Tensor]:
    dense = task_vectors(base, models)
    if mask is None:
        return dense
    rules = zip(dense, unbind(thresholds), unbind(keys), strict=True)
    # Multiplying rather than selecting lets a NaN through, to be reported.
    return [delta * mask(delta, threshold, key) for delta, threshold, key in rules]


def _norms(
    thresholds: Tensor, keys: Tensor, base: Tensor, *models: Tensor, mask: MaskFn
) -> list[Tensor]:
    """Return each row's L1 norm in each dense task vector, and then in each sparsified one."""
    both = [*task_vectors(base, models), *_sparsified(thresholds, keys, base, *models, mask=mask)]
    return [abs(delta).sum(-1) for delta in both]


def _combine(
    factors: Tensor,
    weights: Tensor,
    scale: Tensor,
    thresholds: Tensor,
    keys: Tensor,
    base: Tensor,
    *models: Tensor,
    mask: MaskFn | None,
    elect_sign: bool,
    normalize: bool,
) -> list[Tensor]:
    sparse = _sparsified(thresholds, keys, base, *models, mask=mask)
    votes = [delta * factor for delta, factor in zip(sparse, unbind(factors), strict=True)]
    if elect_sign:
        # Summed by sign, equal and opposite votes cancel exactly; a fused multiply-add's do not.
        positive = add_all([where(vote < 0, 0, vote) for vote in votes])
        negative = add_all([where(vote < 0, vote, 0) for vote in votes])
        is_negative = positive < -negative
        delta = where(is_negative, negative, positive)
        agreeing = [where(is_negative, vote < 0, vote > 0) for vote in votes]
        divisor = add_all([where(x, w, 0) for x, w in zip(agreeing, unbind(weights), strict=True)])
    else:
        delta, divisor = add_all(votes), add_all(unbind(weights))
    if normalize:
        delta = delta / where(abs(divisor) < 1e-8, 1, divisor)
    return [base + delta * scale]


def task_arithmetic(
    operands: Operands,
    sparsify: Callable[[Operands], Sparsifier] | None = None,
    elect_sign: bool = False,
) -> Iterator[HostArray]:
    """Add the weighted task vectors to the base, and yield the result in chunks.

    With `elect_sign`, an entry takes only the deltas whose sign is that of their weighted sum.
    """
    params, weights = operands.params, operands.per_model("weight").astype(np.float32)
    unused = np.zeros((len(list(chunk_bounds(operands.result.shape))), len(weights)))
    mask, thresholds, keys = sparsify(operands) if sparsify else (None, unused[0], unused)
    thresholds, keys, factors = thresholds.astype(np.float32), keys.astype(np.int32), weights
    if params.get("rescale"):  # as mergekit does: back to the task vector's L1 norm
        parts = [
            np.sum(operands.on_device(_norms, thresholds, key, *chunks, mask=mask), 1, np.float64)
            for key, chunks in zip(keys, operands.chunks(), strict=True)
        ]
        dense, kept = np.split(np.sum(parts, axis=0), 2)
        gains = np.where(kept < MIN_NORM, 1, dense / np.maximum(kept, MIN_NORM))
        factors = (weights * gains).astype(np.float32)
    scalars = (factors, weights, np.array([params["lambda"]], np.float32), thresholds)
    settings = {"mask": mask, "elect_sign": elect_sign, "normalize": bool(params["normalize"])}
    for key, chunks in zip(keys, operands.chunks(), strict=True):
        yield from operands.on_device(_combine, *scalars, key, *chunks, **settings)
