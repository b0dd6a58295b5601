"""A base model's weights with an adapter's changes added, as they are read."""

from collections.abc import Mapping

from engine.formats.weights import Weights
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.lora import A_SUFFIX, B_SUFFIX
from engine.ops.matmul import add_matmul
from engine.runtime.offload import Offload


def _folded(weight: Tensor, b: Tensor, a: Tensor) -> list[Tensor]:
    return [add_matmul(weight.to(dtypes.float32), b, a)]


class Folded(Weights):
    def __init__(
        self, base: Weights, factors: Mapping[str, HostArray], scale: float, offload: Offload
    ):
        self.forms = base.forms
        self.base, self.factors, self.scale, self.offload = base, factors, scale, offload

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        values, layer = self.base.rows(name, start, stop), name.removesuffix(".weight")
        if layer + A_SUFFIX not in self.factors:
            return values
        b, a = self.factors[layer + B_SUFFIX][start:stop], self.factors[layer + A_SUFFIX]
        return self.offload(_folded, values, self.scale * b, a)[0]
