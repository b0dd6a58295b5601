"""Quantizing weights to NF4 on their device, a piece at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from engine.backends.protocol import Backend
from engine.formats import bitsandbytes
from engine.formats.safetensors import PIECE
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.nn.storage import fill
from engine.ops.elementwise import where
from engine.ops.nf4 import BLOCK, Stored
from engine.ops.reduce import row_max
from engine.ops.views import halves
from engine.runtime.program import Program

SMALLEST_SCALE = 1e-37  # whose reciprocal is finite


def _encode(blocks: Tensor) -> list[Tensor]:
    """Each value's nearest level, two to a byte, and each block's scale."""
    scales = row_max(where(blocks < 0, -blocks, blocks))
    scaled = blocks * (1 / where(scales < SMALLEST_SCALE, SMALLEST_SCALE, scales))
    bounds = bitsandbytes.midpoints(bitsandbytes.LEVELS).tolist()
    first, *others = ((scaled > bound).to(dtypes.int32) for bound in bounds)
    high, low = halves(sum(others, first).reshape("blocks", BLOCK // 2, 2))
    return [(16 * high + low).to(dtypes.uint8), scales]


class Quantizer:
    def __init__(self, backend: Backend):
        self.backend = backend
        graph = trace(_encode, [Spec(("blocks", BLOCK), dtypes.float32)])
        self.program = Program.alone(graph, backend, {"blocks": PIECE // BLOCK})

    def load(self, matrix: Stored[Tensor], pieces: Iterable[HostArray]) -> None:
        scales = []

        def codes() -> Iterator[HostArray]:
            for piece in pieces:
                blocks = np.pad(piece, (0, -len(piece) % BLOCK)).reshape(-1, BLOCK)
                pairs, block_scales = self.program(blocks)
                scales.append(block_scales.ravel())
                yield pairs

        fill(matrix.codes, codes(), self.backend)
        scale_codes, numbers = bitsandbytes.quantize_scales(np.concatenate(scales))
        fill(matrix.scale_codes, [scale_codes], self.backend)
        fill(matrix.numbers, [numbers], self.backend)
