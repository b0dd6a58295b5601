"""The NF4 format of frozen weights, which are quantized on their device a chunk at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from engine.formats import bitsandbytes
from engine.formats.weights import chunk_bounds
from engine.graph import dtypes
from engine.graph.array import Device
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.linear import Linear
from engine.nn.storage import fill
from engine.nn.weight_format import Dense, Loader, WeightFormat
from engine.ops.elementwise import where
from engine.ops.grouped_matmul import GroupedNf4Matmul
from engine.ops.nf4 import BLOCK, Nf4Linear, Stored, specs
from engine.ops.views import halves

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


class Nf4(WeightFormat):
    """Matrices in NF4, as `ops.nf4` describes, with `group` blocks in a group."""

    grouped_matmul = GroupedNf4Matmul

    def __init__(self, parts: Mapping[str, int], columns: int, group: int):
        super().__init__(parts, columns)
        self.matrices = {
            part: Stored(*(Tensor(*spec) for spec in specs(rows * columns, group)))
            for part, rows in parts.items()
        }

    def tensors(self, parts: Iterable[str]) -> list[Tensor]:
        return [tensor for part in parts for tensor in self.matrices[part]]

    def add_matmul(self, acc: Tensor, x: Tensor, parts: Sequence[str]) -> Tensor:
        op = Nf4Linear(tuple(self.parts[part] for part in parts), self.columns)
        return op(acc, x, *self.tensors(parts))[0]

    def load(self, part: str, chunks: Iterable[HostArray], loader: Loader) -> None:
        matrix, scales = self.matrices[part], []

        def codes() -> Iterator[HostArray]:
            for chunk in chunks:
                packed, block_scales = loader(_quantize_blocks, in_blocks(chunk))
                scales.append(block_scales.ravel())
                yield packed

        fill(matrix.codes, codes(), loader.backend)
        self._fill_scales(
            part, bitsandbytes.quantize_scales(np.concatenate(scales)), loader.backend
        )

    def load_saved(self, part: str, saved: bitsandbytes.SavedMatrix, device: Device) -> None:
        """Store a matrix that a checkpoint holds in NF4 already."""
        fill(self.matrices[part].codes, saved.codes(), device)
        self._fill_scales(part, saved.scales(), device)

    def _fill_scales(self, part: str, arrays: Sequence[HostArray], device: Device) -> None:
        for tensor, values in zip(self.matrices[part][1:], arrays, strict=True):
            fill(tensor, [values], device)

    def values(self, part: str, chunks: Iterable[HostArray]) -> Iterator[HostArray]:
        matrix, width = Stored(*(x.numpy() for x in self.matrices[part])), self.columns
        for start, stop in chunk_bounds((self.parts[part], width)):
            yield bitsandbytes.dequantized(matrix, start * width, stop * width).reshape(-1, width)


def store_in_nf4(layer: Linear, group: int, parts: Sequence[str]) -> None:
    """Store these parts of a layer in NF4. Any others stay dense."""
    columns = layer.in_features

    def alone(part: str, rows: int) -> WeightFormat:
        if part in parts:
            return Nf4({part: rows}, columns, group)
        return Dense({part: rows}, columns, Tensor((rows, columns), layer.weight.dtype))

    if len(parts) == len(layer.parts):
        layer.formats = (Nf4(layer.parts, columns, group),)
    elif parts:
        layer.formats = tuple(alone(*part) for part in layer.parts.items())
