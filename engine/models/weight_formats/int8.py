"""The int8 format of frozen weights, which are quantized on their device as they are loaded."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from engine.formats.weights import InMemory
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.weight_formats.packed import as_panels, in_whole_panels
from engine.nn.storage import fill
from engine.nn.weight_format import Loader, WeightFormat
from engine.ops.int8 import GROUP, Int8Linear, QuantizeRows, Stored, stored_specs


class Int8(WeightFormat):
    """Matrices in int8, as `ops.int8` describes. An adapter on them is for the exact values."""

    micro_tokens = 384  # its kernels read the weights in place, with nothing to unpack first

    def __init__(self, parts: Mapping[str, int], columns: int, levels: int):
        super().__init__(parts, columns)
        self._levels = levels
        self._copies = {
            part: [_unloaded(rows, columns), _unloaded(columns, rows)]
            for part, rows in parts.items()
        }

    def tensors(self, parts: Iterable[str]) -> list[Tensor]:
        return [tensor for part in parts for copy in self._copies[part] for tensor in copy]

    def add_matmul(self, acc: Tensor, x: Tensor, parts: Sequence[str]) -> Tensor:
        rows = tuple(self.parts[part] for part in parts)
        return Int8Linear(rows, self.columns, levels=self._levels)(acc, x, *self.tensors(parts))[0]

    def load(self, part: str, chunks: Iterable[HostArray], loader: Loader) -> None:
        whole = np.concatenate(list(chunks))
        for copy, transposed in zip(self._copies[part], (False, True), strict=True):
            matrix, done = InMemory({part: whole.T if transposed else whole}), 0
            for rows in in_whole_panels(matrix.chunks(part)):
                given = rows.T if transposed else rows
                codes, scales = loader(_quantize, given, levels=self._levels, transposed=transposed)
                groups = as_panels(codes.view(f"u{GROUP}")).view(np.uint8)
                fill(copy.codes, [groups], loader.backend, done * codes.shape[1])
                fill(copy.scales, [scales], loader.backend, done)
                done += len(rows)


def _unloaded(rows: int, columns: int) -> Stored[Tensor]:
    return Stored(*(Tensor(*spec) for spec in stored_specs(rows, columns)))


def _quantize(x: Tensor, levels: int, transposed: bool) -> Sequence[Tensor]:
    """Quantize the rows or the columns of `x`: the device transposes faster than NumPy does."""
    return QuantizeRows(levels)((x.mT if transposed else x).to(dtypes.float32))
