"""Checkpoints in FP8, whose weights are dequantized as they are read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from engine.errors import InputError
from engine.formats.safetensors import FLOAT8
from engine.formats.weights import TensorInfo, Weights
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray

SCALES = "_scale_inv"  # after a weight's name. Despite it, they are multipliers
UNUSED = (SCALES, ".activation_scale")
EXPONENT_BIAS = 127  # of a scale that is a byte


class Dequantized(Weights):
    """An FP8 checkpoint's tensors, without the scales. Each block of a matrix has one scale.

    Those matrices are read in float32, which is exact, and are described as `dtype`.
    """

    def __init__(self, stored: Weights, block: Sequence[int] | None, dtype: DType, path: Path):
        self.stored, self.blocks = stored, dict[str, tuple[int, int]]()
        self.infos = {name: x for name, x in stored.infos.items() if not name.endswith(UNUSED)}
        for name, (shape, stored_dtype) in self.infos.items():
            if stored_dtype != FLOAT8:
                continue
            if len(shape) != 2 or name + SCALES not in stored.infos:
                raise InputError(f"{name} is in FP8, and is not a matrix with {SCALES[1:]}", path)
            grid = (*stored.infos[name + SCALES].shape, 1)[:2]
            height, width = shape if grid == (1, 1) or not block else block
            if grid != (-(-shape[0] // height), -(-shape[1] // width)):
                problem = f"{name} has {grid[0]} x {grid[1]} scales"
                raise InputError(f"{problem}, which does not fit weight_block_size", path)
            self.blocks[name], self.infos[name] = (height, width), TensorInfo(shape, dtype)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        values = self.stored.rows(name, start, stop)
        if name not in self.blocks:
            return values
        (height, width), scales = self.blocks[name], self.stored.read(name + SCALES)
        if scales.dtype == dtypes.uint8:
            scales = np.exp2(scales.astype(np.float32) - EXPONENT_BIAS)
        by_row = scales.reshape(len(scales), -1)[np.arange(start, stop) // height]
        by_value = by_row.astype(np.float32).repeat(width, 1)[:, : values.shape[1]]
        return np.asarray(values.astype(np.float32) * by_value)
