"""The MXFP4 format of frozen experts, which are trained on as their checkpoint stores them."""

from collections.abc import Iterable, Mapping

from engine.backends.cpu import mxfp4
from engine.formats.experts import MXFP4_PARTS
from engine.formats.weights import Weights
from engine.graph.array import Device
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.storage import fill
from engine.nn.weight_format import Loader, WeightFormat
from engine.ops.grouped_matmul import GroupedMxfp4Matmul
from engine.ops.mxfp4 import Stored, specs


class Mxfp4(WeightFormat):
    """A stack of experts' matrices in MXFP4, as `ops.mxfp4` describes."""

    grouped_matmul = GroupedMxfp4Matmul

    def __init__(self, parts: Mapping[str, int], columns: int):
        super().__init__(parts, columns)
        self._matrix = Stored(*(Tensor(*spec) for spec in specs(sum(parts.values()), columns)))

    def tensors(self, parts: Iterable[str]) -> list[Tensor]:
        return list(self._matrix)

    def load(self, part: str, chunks: Iterable[HostArray], loader: Loader) -> None:
        done = 0
        for chunk in chunks:
            for tensor, values in zip(self._matrix, mxfp4.quantize(chunk), strict=True):
                fill(tensor, [values], loader.backend, done * values.shape[1])
            done += len(chunk)

    def load_saved(self, weights: Weights, name: str, device: Device) -> None:
        """Store a stack that a checkpoint holds in MXFP4 already."""
        for tensor, suffix in zip(self._matrix, MXFP4_PARTS, strict=True):
            fill(tensor, weights.chunks(name + suffix), device)
