"""The methods that add the models' changes to a base: task arithmetic, TIES and DARE."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from engine.formats.weights import spans
from engine.graph.dtypes import HostArray
from engine.graph.shapes import volume
from engine.graph.tensor import Tensor
from engine.merge.operands import Operands, changes, entries, total
from engine.ops.constants import arange
from engine.ops.elementwise import NOISE_RANGE, apply, where

SMALLEST_NORM = 1e-7  # of a change that is still rescaled


class Sieve(NamedTuple):
    """Chooses the entries of each model's change that are kept."""

    keeps: Callable[[Tensor, Tensor, Tensor], Tensor]  # (change, bound, mark)
    bounds: HostArray  # one for each model
    marks: HostArray  # (pieces, models) of whole numbers


def _size(change: Tensor) -> Tensor:
    return abs(change)


def _positions(change: Tensor) -> Tensor:
    return arange(volume(change.shape)[0]).reshape(*change.shape)


def _is_large(change: Tensor, least: Tensor, end: Tensor) -> Tensor:
    """Of the entries that are exactly as large as `least`, only those before `end` count."""
    size = _size(change)
    return where(size == least, _positions(change) < end, size > least)


def _is_drawn(change: Tensor, density: Tensor, key: Tensor) -> Tensor:
    return apply("noise", key, _positions(change), 0) < density * NOISE_RANGE


def _sizes(base: Tensor, model: Tensor) -> list[Tensor]:
    return [_size(*changes(base, [model]))]


def largest(operands: Operands) -> Sieve:
    """TIES keeps a share of each change: its largest entries and, of equal ones, the first."""
    cuts = [_cut(operands, 1 + i, density) for i, density in enumerate(operands.each("density"))]
    bounds, ends = map(np.array, zip(*cuts, strict=True))
    width = operands.result.size // operands.result.shape[0]
    marks = [
        np.clip(ends, start * width, stop * width) - start * width
        for start, stop in spans(operands.result.shape)
    ]
    return Sieve(_is_large, bounds, np.array(marks))


def _cut(operands: Operands, model: int, density: float) -> tuple[float, int]:
    """The size of the smallest entry that is kept, and the position after the last such one."""

    def pieces() -> Iterator[HostArray]:
        return (operands.offload(_sizes, *x)[0].ravel() for x in operands.pieces(0, model))

    count = operands.result.size
    if density in (0, 1):
        return (0 if density else np.inf), count
    kept, sizes, start = max(1, int(density * count)), np.empty(count, np.float32), 0
    for piece in pieces():
        sizes[start : start + len(piece)] = piece
        start += len(piece)
    sizes.partition(count - kept)
    least = sizes[count - kept]
    wanted, start = np.count_nonzero(sizes[count - kept :] == least), 0
    if least and sizes[: count - kept].max(initial=0) == least:
        for piece in pieces():
            if len(equals := np.flatnonzero(piece == least)) >= wanted:
                return least, start + equals[wanted - 1] + 1
            wanted, start = wanted - len(equals), start + len(piece)
    return least, count


def at_random(operands: Operands) -> Sieve:
    """DARE keeps each entry with a probability. The draw is a hash, alike on every device."""
    shape = (len(list(spans(operands.result.shape))), len(operands.own))
    return Sieve(_is_drawn, operands.each("density"), operands.random.integers(2**31, size=shape))


def _sifted(
    bounds: Tensor,
    marks: Tensor,
    base: Tensor,
    *models: Tensor,
    keeps: Callable[..., Tensor] | None,
) -> list[Tensor]:
    whole = changes(base, models)
    if keeps is None:
        return whole
    rules = zip(whole, entries(bounds), entries(marks), strict=True)
    # Multiplying rather than choosing lets a NaN through, to be reported.
    return [change * keeps(change, bound, mark) for change, bound, mark in rules]


def _norms(
    bounds: Tensor, marks: Tensor, base: Tensor, *models: Tensor, keeps: Callable[..., Tensor]
) -> list[Tensor]:
    """Each row's L1 norm in each whole change, and then in each sifted one."""
    both = [*changes(base, models), *_sifted(bounds, marks, base, *models, keeps=keeps)]
    return [_size(change).sum(-1) for change in both]


def _combined(
    factors: Tensor,
    weights: Tensor,
    strength: Tensor,
    bounds: Tensor,
    marks: Tensor,
    base: Tensor,
    *models: Tensor,
    keeps: Callable[..., Tensor] | None,
    elect: bool,
    normalize: bool,
) -> list[Tensor]:
    sifted = _sifted(bounds, marks, base, *models, keeps=keeps)
    votes = [change * factor for change, factor in zip(sifted, entries(factors), strict=True)]
    if elect:
        # Summed by sign, equal and opposite votes cancel exactly; a fused multiply-add's do not.
        rises = total([where(vote < 0, 0, vote) for vote in votes])
        falls = total([where(vote < 0, vote, 0) for vote in votes])
        falling = rises < -falls
        change = where(falling, falls, rises)
        agreeing = [where(falling, vote < 0, vote > 0) for vote in votes]
        divisor = total([where(x, w, 0) for x, w in zip(agreeing, entries(weights), strict=True)])
    else:
        change, divisor = total(votes), total(entries(weights))
    if normalize:
        change = change / where(_size(divisor) < 1e-8, 1, divisor)
    return [base + change * strength]


def add_changes(
    operands: Operands, sieve: Callable[[Operands], Sieve] | None = None, elect: bool = False
) -> Iterator[HostArray]:
    """With `elect`, each entry takes only the changes that have the sign of their weighted sum."""
    shared, weights = operands.shared, operands.each("weight").astype(np.float32)
    unused = np.zeros((len(list(spans(operands.result.shape))), len(weights)))
    keeps, bounds, marks = sieve(operands) if sieve else (None, unused[0], unused)
    bounds, marks, factors = bounds.astype(np.float32), marks.astype(np.int32), weights
    if shared.get("rescale"):  # as mergekit does: back to the change's L1 norm
        parts = [
            np.sum(operands.offload(_norms, bounds, mark, *pieces, keeps=keeps), 1, np.float64)
            for mark, pieces in zip(marks, operands.pieces(), strict=True)
        ]
        whole, kept = np.split(np.sum(parts, axis=0), 2)
        gains = np.where(kept < SMALLEST_NORM, 1, whole / np.maximum(kept, SMALLEST_NORM))
        factors = (weights * gains).astype(np.float32)
    numbers = (factors, weights, np.array([shared["lambda"]], np.float32), bounds)
    settings = {"keeps": keeps, "elect": elect, "normalize": bool(shared["normalize"])}
    for mark, pieces in zip(marks, operands.pieces(), strict=True):
        yield from operands.offload(_combined, *numbers, mark, *pieces, **settings)
