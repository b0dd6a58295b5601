"""Quantizing weights to NF4 on their device, a chunk at a time."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from engine.backends.protocol import Backend
from engine.formats import bitsandbytes
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.storage import fill
from engine.ops.elementwise import where
from engine.ops.nf4 import BLOCK, Stored
from engine.ops.views import halves
from engine.runtime.device_runner import DeviceRunner

MIN_SCALE = 1e-37  # keeps a scale's reciprocal finite


def in_blocks(chunk: HostArray) -> HostArray:
    flat = chunk.ravel().astype(np.float32, copy=False)
    return np.pad(flat, (0, -len(flat) % BLOCK)).reshape(-1, BLOCK)


def magnitudes(blocks: Tensor) -> Tensor:
    """Return the largest absolute value in each block."""
    return abs(blocks).amax(-1, keepdim=True)


def steps_up(blocks: Tensor, scales: Tensor) -> list[Tensor]:
    """Return a mask for each NF4 level but the lowest: the values that round to it or above."""
    scaled = blocks * (1 / where(scales < MIN_SCALE, MIN_SCALE, scales))
    return [scaled > bound for bound in bitsandbytes.midpoints(bitsandbytes.LEVELS).tolist()]


def paired_codes(masks: Sequence[Tensor]) -> Tensor:
    first, *others = (mask.to(dtypes.int32) for mask in masks)
    high, low = halves(sum(others, first).reshape(first.shape[0], BLOCK // 2, 2))
    return (16 * high + low).to(dtypes.uint8)


def _quantize_blocks(blocks: Tensor) -> list[Tensor]:
    scales = magnitudes(blocks)
    return [paired_codes(steps_up(blocks, scales)), scales]


class Quantizer:
    """A loader that quantizes matrices to NF4 as it writes them to a device."""

    def __init__(self, backend: Backend):
        self.backend, self.run = backend, DeviceRunner(backend)

    def load(self, matrix: Stored[Tensor], chunks: Iterable[HostArray]) -> None:
        scales = []

        def codes() -> Iterator[HostArray]:
            for chunk in chunks:
                packed, block_scales = self.run(_quantize_blocks, in_blocks(chunk))
                scales.append(block_scales.ravel())
                yield packed

        fill(matrix.codes, codes(), self.backend)
        scale_codes, numbers = bitsandbytes.quantize_scales(np.concatenate(scales))
        fill(matrix.scale_codes, [scale_codes], self.backend)
        fill(matrix.numbers, [numbers], self.backend)
