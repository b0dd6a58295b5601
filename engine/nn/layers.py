"""The layers that a decoder is made of."""

from collections.abc import Callable
from itertools import accumulate

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.nn.module import Module, Slot
from engine.ops.indexing import take_rows
from engine.ops.matmul import linear
from engine.ops.norm import add_rms_norm
from engine.ops.views import split


class Projections(Module):
    """A checkpoint's linear layers that read the same input, joined into one matmul."""

    def __init__(self, dtype: DType, inputs: int, **outputs: int):
        self.inputs, self.outputs = inputs, outputs
        self.starts = dict(zip(outputs, accumulate(outputs.values(), initial=0), strict=False))
        self.weight = Tensor((sum(outputs.values()), inputs), dtype)
        self.adapter: Callable[[Tensor, Tensor], Tensor] | None = None  # (input, output) to output

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        joined = linear(x, self.weight)
        if self.adapter:
            joined = self.adapter(x, joined)
        return split(joined, list(self.outputs.values()))

    def prefix(self, attribute: str) -> str:
        return ""  # the parts have names of their own

    def own_slots(self) -> dict[str, Slot]:
        return {
            f"{name}.weight": Slot(self.weight, self.starts[name], (rows, self.inputs))
            for name, rows in self.outputs.items()
        }


class TokenTable(Module):
    """A row for each token: the embeddings, or the head."""

    def __init__(self, dtype: DType, vocabulary: int, width: int):
        self.weight = Tensor((vocabulary, width), dtype)

    def __call__(self, ids: Tensor) -> Tensor:
        return take_rows(self.weight, ids)


class ResidualNorm(Module):
    """Adds the previous sublayer's change to the residual stream, then normalises it."""

    def __init__(self, dtype: DType, width: int, eps: float):
        self.weight = Tensor((width,), dtype)
        self.eps = eps

    def __call__(self, stream: Tensor, change: Tensor | None) -> tuple[Tensor, Tensor]:
        return add_rms_norm(stream, change, self.weight, self.eps)
