"""Quantizing weights to NF4 on their device, a piece at a time."""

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
from engine.runtime.offload import Offload

SMALLEST_SCALE = 1e-37  # whose reciprocal is finite


def in_blocks(piece: HostArray) -> HostArray:
    flat = piece.ravel().astype(np.float32, copy=False)
    return np.pad(flat, (0, -len(flat) % BLOCK)).reshape(-1, BLOCK)


def magnitudes(blocks: Tensor) -> Tensor:
    """The largest in each block."""
    return abs(blocks).amax(-1, keepdim=True)


def steps_up(blocks: Tensor, scales: Tensor) -> list[Tensor]:
    """For each level but the lowest, whether a value's nearest level is at least that one."""
    scaled = blocks * (1 / where(scales < SMALLEST_SCALE, SMALLEST_SCALE, scales))
    return [scaled > bound for bound in bitsandbytes.midpoints(bitsandbytes.LEVELS).tolist()]


def paired_codes(steps: Sequence[Tensor]) -> Tensor:
    first, *others = (step.to(dtypes.int32) for step in steps)
    high, low = halves(sum(others, first).reshape(first.shape[0], BLOCK // 2, 2))
    return (16 * high + low).to(dtypes.uint8)


def _encode(blocks: Tensor) -> list[Tensor]:
    scales = magnitudes(blocks)
    return [paired_codes(steps_up(blocks, scales)), scales]


class Quantizer:
    def __init__(self, backend: Backend):
        self.backend = backend
        self.offload = Offload(backend)

    def load(self, matrix: Stored[Tensor], pieces: Iterable[HostArray]) -> None:
        scales = []

        def codes() -> Iterator[HostArray]:
            for piece in pieces:
                pairs, block_scales = self.offload(_encode, in_blocks(piece))
                scales.append(block_scales.ravel())
                yield pairs

        fill(matrix.codes, codes(), self.backend)
        scale_codes, numbers = bitsandbytes.quantize_scales(np.concatenate(scales))
        fill(matrix.scale_codes, [scale_codes], self.backend)
        fill(matrix.numbers, [numbers], self.backend)
