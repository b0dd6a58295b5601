"""Rounding a model's weights to 16 bits without losing a small update.

A 16-bit base lies exactly on its dtype's grid, so rounding to nearest undoes every change of less
than half a step. Stochastic rounding keeps such changes on average.
"""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engine.backends.cpu.quantization import FloatFormat, narrow, pipelined
from engine.formats.weights import CHUNK_SIZE, TensorInfo, Weights, chunk_bounds, finite
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.models.pretrained import PretrainedModel
from engine.seeds import Purpose, make_rng

SAMPLED_ROWS = 16  # of each stored tensor
NUM_OFFSETS = 1 << 12  # at which a row of noise can start in its table


class Noise(Weights):
    """16 random bits for each weight, which depend only on the seed, its name and its position.

    Each row is a random window of one table, XORed with a random mask. That is several times
    faster than drawing every number, and any two are still uniform and independent.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], seed: int):
        self.infos = {x: TensorInfo(shape, np.dtype(np.uint16)) for x, shape in shapes.items()}
        self.seed = seed

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        _, *row = self.infos[name].shape
        rng = make_rng(self.seed, Purpose.ROUNDING, zlib.crc32(name.encode()))
        table = rng.integers(1 << 16, size=NUM_OFFSETS + math.prod(row), dtype=np.uint16)
        offsets, masks = rng.integers(1 << 16, size=(stop, 2), dtype=np.uint16)[start:].T
        noise: HostArray = sliding_window_view(table, math.prod(row))[offsets % NUM_OFFSETS]
        noise ^= masks[:, None]
        return noise.reshape(stop - start, *row)


def rounding_seed(
    models: Sequence[PretrainedModel], seed: int = 0, blended: bool = False
) -> int | None:
    """Return the seed for rounding weights made from `models`, or None to round to nearest.

    Only a plain conversion rounds to nearest, as other tools do: that of full models which are
    not `blended` and carry no small update.

    The seed depends on the inputs, since an earlier result may be one of them. The noise that
    rounded its weights up would round them up again, however small its share of a merge.
    """
    if not blended and not any(model.adapter or _has_small_update(model) for model in models):
        return None
    digest = 0
    for rows in chain.from_iterable(map(_sample_rows, models)):
        digest = zlib.crc32(rows.view(np.uint8).data, digest)
    return seed << 32 | digest


def rounded_weights(
    tensors: Iterable[tuple[str, Iterable[HostArray]]],
    infos: Mapping[str, TensorInfo],
    seed: int | None,
) -> Iterator[tuple[str, Iterator[HostArray]]]:
    """Yield each tensor's name and its chunks, cast to the dtype in `infos` and checked finite."""
    shapes = {name: info.shape for name, info in infos.items()}
    noise = None if seed is None else Noise(shapes, seed)

    def stored(name: str, bounds: tuple[int, int], chunk: HostArray) -> tuple[str, HostArray]:
        if (dtype := infos[name].dtype) not in (chunk.dtype, dtypes.float32):
            chunk = narrow(chunk, dtype, noise.rows(name, *bounds) if noise else None)
        return name, next(finite(name, [chunk.astype(dtype, copy=False)]))

    results = pipelined(
        partial(stored, name, bounds, chunk)
        for name, chunks in tensors
        for bounds, chunk in zip(chunk_bounds(infos[name].shape), chunks, strict=True)
    )
    return ((name, map(itemgetter(1), group)) for name, group in groupby(results, itemgetter(0)))


def grid_type(model: PretrainedModel) -> DType:
    """Return the narrowest dtype on or near whose values most of a model's stored weights lie."""
    for dtype in dtypes.HALVES:
        on, near, far = _grid_counts(_sample_rows(model), dtype)
        if on + near > 2 * far:
            return dtype
    return dtypes.float32


def _has_small_update(model: PretrainedModel) -> bool:
    """Return whether float32 weights cluster around 16-bit values, as after a full fine-tune.

    Other weights are as often near such a value as far from it, within five standard deviations.
    """
    sample = [rows for rows in _sample_rows(model) if rows.dtype == dtypes.float32]
    counts = (_grid_counts(sample, dtype) for dtype in dtypes.HALVES)
    return any(near - far > 5 * math.sqrt(near + far) for _, near, far in counts)


def _grid_counts(sample: Iterable[HostArray], dtype: DType) -> tuple[int, int, int]:
    """Count the weights on a dtype's grid, within a quarter of a step of it, and further away."""
    step = 1 << FloatFormat.of(dtype).dropped_bits
    on = near = total = 0
    for rows in sample:
        low_bits = rows.astype(np.float32).view(np.uint32) & step - 1
        on, total = on + int(np.count_nonzero(low_bits == 0)), total + low_bits.size
        near += int(np.count_nonzero(np.minimum(low_bits, step - low_bits) < step // 4))
    return on, near - on, total - near


def _sample_rows(model: PretrainedModel) -> Iterator[HostArray]:
    """Yield the first rows of each tensor of a model's base, as they are stored."""
    stored = model.base.weights(quantized=True)
    for name, info in sorted(stored.infos.items()):
        is_stack = len(info.shape) > 2 and info.size > CHUNK_SIZE  # whose rows are whole experts
        rows = stored.rows(name, 0, 1 if is_stack else min(SAMPLED_ROWS, info.shape[0]))
        yield rows[0, :SAMPLED_ROWS] if is_stack else rows
