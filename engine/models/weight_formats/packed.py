"""The format of frozen weights on a CPU: exact, and packed once for its micro-kernels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from engine.formats.weights import regrouped
from engine.graph.dtypes import DType, HostArray
from engine.graph.tensor import Tensor
from engine.nn.storage import fill
from engine.nn.weight_format import Loader, WeightFormat
from engine.ops.grouped_matmul import GroupedPackedMatmul
from engine.ops.packed import PANEL, PackedLinear, packed_spec


class Packed(WeightFormat):
    """Matrices in panels, as `ops.packed` describes. One copy serves both directions."""

    grouped_matmul = GroupedPackedMatmul

    def __init__(self, parts: Mapping[str, int], columns: int, dtype: DType):
        super().__init__(parts, columns)
        self._packed = {x: Tensor(*packed_spec(rows, columns, dtype)) for x, rows in parts.items()}

    def tensors(self, parts: Iterable[str]) -> list[Tensor]:
        return [self._packed[part] for part in parts]

    def add_matmul(self, acc: Tensor, x: Tensor, parts: Sequence[str]) -> Tensor:
        op = PackedLinear(tuple(self.parts[part] for part in parts), self.columns)
        return op(acc, x, *self.tensors(parts))[0]

    def load(self, part: str, chunks: Iterable[HostArray], loader: Loader) -> None:
        fill(self._packed[part], map(as_panels, in_whole_panels(chunks)), loader.backend)


def in_whole_panels(chunks: Iterable[HostArray]) -> Iterator[HostArray]:
    """Regroup chunks of rows into multiples of PANEL rows. The last is padded with zeros."""
    for rows in regrouped(chunks, PANEL):
        yield np.pad(rows, ((0, PANEL - len(rows)), (0, 0))) if len(rows) < PANEL else rows


def as_panels(rows: HostArray) -> HostArray:
    """Transpose each PANEL rows. NumPy copies integers faster than it does bfloat16."""
    panels = rows.view(f"u{rows.itemsize}").reshape(-1, PANEL, rows.shape[1])
    return np.ascontiguousarray(panels.mT).view(rows.dtype)
