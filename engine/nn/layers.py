"""The layers that a decoder is made of."""

from itertools import accumulate, chain
from typing import Protocol

from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.nn.module import Module, Slot
from engine.ops import nf4
from engine.ops.indexing import take_rows
from engine.ops.matmul import add_matmul, linear
from engine.ops.norm import add_rms_norm
from engine.ops.views import concatenate, split, zeros


class Adapter(Protocol):
    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Tensor]:
        """What to add to some parts' outputs for `x`."""


class Projections(Module):
    """A checkpoint's linear layers that read the same input, joined into one matmul."""

    def __init__(self, dtype: DType, inputs: int, **outputs: int):
        self.inputs, self.outputs = inputs, outputs
        self.starts = dict(zip(outputs, accumulate(outputs.values(), initial=0), strict=False))
        self.weight = Tensor((sum(outputs.values()), inputs), dtype)
        self.quantized: dict[str, nf4.Stored[Tensor]] = {}  # by part; if any, instead of `weight`
        self.adapters: tuple[Adapter, ...] = ()

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> tuple[Tensor, ...]:
        # The product is added to the adapters' changes, and not the reverse: in 16 bits, a small
        # change would vanish when added to a product that is already rounded.
        changes = {part: zeros((x.shape[0], n), x.dtype) for part, n in self.outputs.items()}
        for adapter in self.adapters:
            changes |= adapter(x, dropout_keys)
        rows, change = tuple(self.outputs.values()), concatenate(list(changes.values()))
        if self.quantized:
            stored = chain(*self.quantized.values())
            (joined,) = nf4.Nf4Linear(rows, self.inputs)(change, x, *stored)
        elif self.adapters:
            joined = add_matmul(change, x, self.weight.mT)
        else:
            joined = linear(x, self.weight)
        return split(joined, rows)

    def quantize(self, group: int) -> None:
        for part, rows in self.outputs.items():
            specs = nf4.specs(rows * self.inputs, group)
            self.quantized[part] = nf4.Stored(*(Tensor(*spec) for spec in specs))

    def prefix(self, attribute: str) -> str:
        return ""  # the parts have names of their own

    def own_slots(self) -> dict[str, Slot]:
        return {
            f"{name}.weight": Slot(self.weight, self.starts[name], (rows, self.inputs))
            for name, rows in self.outputs.items()
        }


def projections(model: Module) -> list[tuple[str, Projections]]:
    return [(path, layer) for path, layer in model.modules() if isinstance(layer, Projections)]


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
