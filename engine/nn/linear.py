"""Linear layers: the fused projections of a decoder layer, and a classifier's head."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, TypeAlias

from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.nn.layer import Layer, ParamSlice
from engine.ops import nf4
from engine.ops.fused_lora import MAX_FUSED_RANK, BaseView, padded_shape
from engine.ops.matmul import add_matmul, linear
from engine.ops.views import concatenate, split, zeros

SCORE = "score.weight"  # the name of a ScoreHead's weight


class Delta(NamedTuple):
    """An adapter's effect on a linear layer's output, before any bias: add, then transform."""

    addend: Tensor
    transform: Callable[[Tensor], Tensor] = lambda output: output


# Maps a FusedLinear's input and dropout keys to the deltas of some of its parts, by name.
Adapter: TypeAlias = Callable[[Tensor, Tensor | None], dict[str, Delta]]


class FusedLinear(Layer):
    """Linear layers (its parts, such as Q, K and V) that share an input and run as one matmul."""

    def __init__(
        self,
        dtype: DType,
        in_features: int,
        parts: Mapping[str, int],  # the output features of each, by name
        bias: bool = False,
        transposed: bool = False,
        split_sizes: Sequence[int] = (),  # of the results, if the checkpoint fuses them as one part
    ):
        self.in_features, self.parts = in_features, parts
        self.transposed, self.split_sizes = transposed, split_sizes
        self.starts = dict(zip(parts, accumulate(parts.values(), initial=0), strict=False))
        self.weight = Tensor((sum(parts.values()), in_features), dtype)
        self.biases = {part: Tensor((rows,), dtype) for part, rows in parts.items() if bias}
        self.quantized: dict[str, nf4.Stored[Tensor]] = {}  # by part; if any, instead of `weight`
        self.unquantized: dict[str, Tensor] = {}  # the other parts, if only some are quantized
        self.row_norms: dict[str, Tensor] = {}  # of the frozen weight, for parts with DoRA
        self.adapters: tuple[Adapter, ...] = ()

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Sequence[Tensor]:
        # The base matmul is added to the adapters' deltas, and not the reverse: in 16 bits, a small
        # delta would vanish when added to a result that is already rounded.
        sizes = self.parts
        deltas = {part: Delta(zeros((x.shape[0], n), x.dtype)) for part, n in sizes.items()}
        for adapter in self.adapters:
            deltas |= adapter(x, dropout_keys)
        if self.adapters or self.quantized:
            fused = self.add_base(concatenate([delta.addend for delta in deltas.values()], -1), x)
        else:
            fused = linear(x, self.weight)
        outputs = []
        for part, output in zip(deltas, split(fused, list(sizes.values())), strict=True):
            output = deltas[part].transform(output)
            outputs.append(output + self.biases[part] if self.biases else output)
        is_stored_fused = len(self.split_sizes) > len(outputs)
        return split(outputs[0], self.split_sizes) if is_stored_fused else outputs

    def add_base(self, total: Tensor, x: Tensor, part: str | None = None) -> Tensor:
        """Return total + x @ W', where W is the frozen weight of all parts or of one."""
        parts = [part] if part else list(self.parts)
        if part in self.unquantized:
            return add_matmul(total, x, self.unquantized[part].mT)
        if self.unquantized and not part:
            totals = zip(split(total, list(self.parts.values())), parts, strict=True)
            return concatenate([self.add_base(own, x, name) for own, name in totals], -1)
        if self.quantized:
            rows = tuple(self.parts[name] for name in parts)
            stored = (self.quantized[name] for name in parts)
            return nf4.Nf4Linear(rows, self.in_features)(total, x, *chain(*stored))[0]
        weight, shape = self.weight, (sum(self.parts.values()), self.in_features)
        if weight.shape != shape:
            (weight,) = BaseView(*shape)(weight)
        if part:
            weights = split(weight, list(self.parts.values()), axis=0)
            weight = weights[list(self.parts).index(part)]
        return add_matmul(total, x, weight.mT)

    def pad_for_lora(self, rank: int) -> None:
        """Pad the weight to make room for LoRA factors whose ranks add up to `rank`."""
        if 0 < rank <= MAX_FUSED_RANK:
            shape = padded_shape(sum(self.parts.values()), self.in_features, rank)
            self.weight = Tensor(shape, self.weight.dtype)

    def quantize(self, group: int, parts: Sequence[str]) -> None:
        """Store the given parts in NF4."""
        for part, rows in self.parts.items():
            if part in parts:
                specs = nf4.specs(rows * self.in_features, group)
                self.quantized[part] = nf4.Stored(*(Tensor(*spec) for spec in specs))
            elif parts:
                self.unquantized[part] = Tensor((rows, self.in_features), self.weight.dtype)

    def prefix(self, attribute: str) -> str:
        return ""  # the parts have names of their own

    def own_slots(self) -> dict[str, ParamSlice]:
        params = {}
        for part, rows in self.parts.items():
            weight = self.unquantized.get(part, self.weight)
            start = self.starts[part] if weight is self.weight else 0
            shape = (rows, self.in_features)
            params[f"{part}.weight"] = ParamSlice(weight, start, shape, self.transposed)
            params |= {f"{part}.bias": ParamSlice.whole(self.biases[part])} if self.biases else {}
        return params


def fused_linears(model: Layer) -> list[tuple[str, FusedLinear]]:
    return [(path, x) for path, x in model.modules() if isinstance(x, FusedLinear)]


class ScoreHead(Layer):
    """A classifier's or regressor's head, which is small and so stays in float32."""

    def __init__(self, hidden_size: int, num_labels: int):
        self.weight = Tensor((num_labels, hidden_size), dtypes.float32)

    def __call__(self, hidden: Tensor) -> Tensor:
        return linear(hidden.to(dtypes.float32), self.weight)
