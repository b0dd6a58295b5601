"""Storing a model's weights in 16 bits without losing a small update.

A 16-bit base lies exactly on its type's grid, so rounding to nearest undoes every change of less
than half a step. Stochastic rounding keeps such changes on average.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from engine.backends.cpu.encoding import narrow
from engine.formats.weights import Form, Weights, finite, spans
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.models.checkpoint import Checkpoint
from engine.seeds import Purpose, stream

SAMPLED_ROWS = 16  # of each stored tensor
PER_DRAW = 4  # 16-bit numbers in one of the generator's


class Noise(Weights):
    """16 random bits for each weight, which depend only on the seed, its name and its position."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], seed: int):
        self.forms = {name: Form(shape, np.dtype(np.uint16)) for name, shape in shapes.items()}
        self.seed = seed

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        _, *row = self.forms[name].shape
        skipped, first = divmod(start * math.prod(row), PER_DRAW)
        end = first + (stop - start) * math.prod(row)
        random = stream(self.seed, Purpose.ROUNDING, zlib.crc32(name.encode())).bit_generator
        random.advance(skipped)
        draws = random.random_raw(-(-end // PER_DRAW))
        return draws.view(np.uint16)[first:end].reshape(stop - start, *row)


def rounding_seed(models: Sequence[Checkpoint], seed: int = 0, blended: bool = False) -> int | None:
    """The seed of the noise for weights that come from `models`, or None to round to nearest.

    Only a plain conversion rounds to nearest, as other tools do: that of whole models which are
    not `blended` and carry no small update.

    The seed depends on the inputs, since an earlier result may be one of them. The noise that
    rounded its weights up would round them up again, whatever share of it is taken.
    """
    stochastic, digest = blended or any(model.adapter for model in models), 0
    for model in models:
        stochastic = stochastic or _has_small_update(model)
        for rows in _sample(model):
            digest = zlib.crc32(rows.view(np.uint8).data, digest)
    return seed << 32 | digest if stochastic else None


def narrowed(
    name: str, form: Form, pieces: Iterable[HostArray], seed: int | None
) -> Iterator[HostArray]:
    """A tensor's pieces in the type of `form`, provided that they are finite in it."""
    noise = None if seed is None else Noise({name: form.shape}, seed)

    def stored(piece: HostArray, span: tuple[int, int]) -> HostArray:
        if form.dtype in (piece.dtype, dtypes.float32):
            return piece.astype(form.dtype, copy=False)
        return narrow(piece, form.dtype, noise.rows(name, *span) if noise else None)

    return finite(name, (stored(*x) for x in zip(pieces, spans(form.shape), strict=True)))


def _sample(model: Checkpoint) -> Iterator[HostArray]:
    stored = model.base.weights(quantized=True)
    for name, form in sorted(stored.forms.items()):
        yield stored.rows(name, 0, min(SAMPLED_ROWS, form.shape[0]))


def _has_small_update(model: Checkpoint) -> bool:
    """Whether its float32 weights cluster around 16-bit values, as after a full fine-tune.

    Of other weights that 16 bits cannot hold, half lie within a quarter of a step of such a value.
    """
    near, inexact = np.zeros((2, len(dtypes.HALVES)))
    steps = np.array([[1 << 16], [1 << 13]], np.uint32)  # of bf16 and fp16, in those of float32
    for rows in _sample(model):
        if rows.dtype == dtypes.float32:
            rests = rows.view(np.uint32).ravel() & (steps - 1)
            distances = np.minimum(rests, steps - rests)
            inexact += np.count_nonzero(distances, axis=1)
            near += np.count_nonzero((distances > 0) & (distances < steps // 4), axis=1)
    return bool((near > inexact / 2 + 2.5 * np.sqrt(inexact)).any())  # five standard deviations
