"""Linear layers and norms."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, Protocol

from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.nn.component import Component, Slot
from engine.ops import nf4
from engine.ops.borders import WIDEST, Corner, frame_shape
from engine.ops.norm import residual_layer_norm, residual_rms_norm
from engine.ops.products import add_matmul, linear
from engine.ops.views import concatenate, split, zeros

SCORE = "score.weight"  # the name of a Scorer's


class Change(NamedTuple):
    """What an adapter does to a layer's output, before any bias."""

    added: Tensor
    then: Callable[[Tensor], Tensor] = lambda output: output


class Adapter(Protocol):
    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Change]:
        """For some parts' outputs for `x`."""


class Projections(Component):
    """A checkpoint's linear layers that read the same input, joined into one matmul."""

    def __init__(
        self,
        dtype: DType,
        inputs: int,
        outputs: Mapping[str, int],
        bias: bool = False,
        transposed: bool = False,
        results: Sequence[int] = (),  # their widths, which one fused part is cut into
    ):
        self.inputs, self.outputs, self.transposed, self.results = (
            inputs,
            outputs,
            transposed,
            results,
        )
        self.starts = dict(zip(outputs, accumulate(outputs.values(), initial=0), strict=False))
        self.weight = Tensor((sum(outputs.values()), inputs), dtype)
        self.biases = {part: Tensor((rows,), dtype) for part, rows in outputs.items() if bias}
        self.quantized: dict[str, nf4.Stored[Tensor]] = {}  # by part; if any, instead of `weight`
        self.unquantized: dict[str, Tensor] = {}  # the other parts, if only some are quantized
        self.row_lengths: dict[str, Tensor] = {}  # of the parts whose adapters need them
        self.adapters: tuple[Adapter, ...] = ()

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Sequence[Tensor]:
        # The product is added to the adapters' changes, and not the reverse: in 16 bits, a small
        # change would vanish when added to a product that is already rounded.
        changes = {
            part: Change(zeros((x.shape[0], n), x.dtype)) for part, n in self.outputs.items()
        }
        for adapter in self.adapters:
            changes |= adapter(x, dropout_keys)
        if self.adapters or self.quantized:
            joined = self.add_product(
                concatenate([change.added for change in changes.values()], -1), x
            )
        else:
            joined = linear(x, self.weight)
        outputs = []
        for part, output in zip(changes, split(joined, list(self.outputs.values())), strict=True):
            output = changes[part].then(output)
            outputs.append(output + self.biases[part] if self.biases else output)
        return split(outputs[0], self.results) if len(self.results) > len(outputs) else outputs

    def add_product(self, total: Tensor, x: Tensor, part: str | None = None) -> Tensor:
        """total + x @ W', for the frozen weight of all parts or of one."""
        parts = [part] if part else list(self.outputs)
        if part in self.unquantized:
            return add_matmul(total, x, self.unquantized[part].mT)
        if self.unquantized and not part:
            totals = zip(split(total, list(self.outputs.values())), parts, strict=True)
            return concatenate([self.add_product(own, x, name) for own, name in totals], -1)
        if self.quantized:
            rows, stored = (
                tuple(self.outputs[x] for x in parts),
                map(self.quantized.__getitem__, parts),
            )
            return nf4.Nf4Linear(rows, self.inputs)(total, x, *chain(*stored))[0]
        weight, shape = self.weight, (sum(self.outputs.values()), self.inputs)
        if weight.shape != shape:
            (weight,) = Corner(*shape)(weight)
        if part:
            weights = split(weight, list(self.outputs.values()), axis=0)
            weight = weights[list(self.outputs).index(part)]
        return add_matmul(total, x, weight.mT)

    def frame(self, rank: int) -> None:
        """Leave room around the weight for the factors of adapters with that rank in all."""
        if 0 < rank <= WIDEST:
            shape = frame_shape(sum(self.outputs.values()), self.inputs, rank)
            self.weight = Tensor(shape, self.weight.dtype)

    def quantize(self, group: int, parts: Sequence[str]) -> None:
        """Hold some of its parts in NF4."""
        for part, rows in self.outputs.items():
            if part in parts:
                specs = nf4.specs(rows * self.inputs, group)
                self.quantized[part] = nf4.Stored(*(Tensor(*spec) for spec in specs))
            elif parts:
                self.unquantized[part] = Tensor((rows, self.inputs), self.weight.dtype)

    def prefix(self, attribute: str) -> str:
        return ""  # the parts have names of their own

    def own_slots(self) -> dict[str, Slot]:
        slots = {}
        for part, rows in self.outputs.items():
            weight = self.unquantized.get(part, self.weight)
            start = self.starts[part] if weight is self.weight else 0
            slots[f"{part}.weight"] = Slot(weight, start, (rows, self.inputs), self.transposed)
            slots |= {f"{part}.bias": Slot.whole(self.biases[part])} if self.biases else {}
        return slots


def projections(model: Component) -> list[tuple[str, Projections]]:
    return [(path, layer) for path, layer in model.modules() if isinstance(layer, Projections)]


class Norm(Component):
    """An RMS norm, of each head if it is narrower than its input. The gain is weight + offset."""

    def __init__(self, dtype: DType, width: int, eps: float, offset: float = 0.0):
        self.weight = Tensor((width,), dtype)
        self.eps, self.offset = eps, offset

    def __call__(self, x: Tensor) -> Tensor:
        return self.after_adding(x, None)[1]

    def after_adding(self, stream: Tensor, change: Tensor | None) -> tuple[Tensor, Tensor]:
        """The residual stream with the previous sublayer's change, and its normalised form."""
        return residual_rms_norm(stream, change, self.weight, self.eps, self.offset)


class LayerNorm(Norm):
    def __init__(self, dtype: DType, width: int, eps: float):
        super().__init__(dtype, width, eps)
        self.bias = Tensor((width,), dtype)

    def after_adding(self, stream: Tensor, change: Tensor | None) -> tuple[Tensor, Tensor]:
        return residual_layer_norm(stream, change, self.weight, self.bias, self.eps)


class Scorer(Component):
    """A classifier's or regressor's head. It is small, so it stays in float32."""

    def __init__(self, width: int, outputs: int):
        self.weight = Tensor((outputs, width), dtypes.float32)

    def __call__(self, hidden: Tensor) -> Tensor:
        return linear(hidden.to(dtypes.float32), self.weight)
