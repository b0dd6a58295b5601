"""Linear layers: the fused projections of a layer, and the small ones of a head."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.graph.tensor import Tensor
from engine.nn.layer import Layer, ParamSlice
from engine.nn.weight_format import Dense, WeightFormat
from engine.ops.fused_lora import MAX_FUSED_RANK, padded_shape
from engine.ops.matmul import linear
from engine.ops.views import concatenate, split, zeros

HEAD_MODULES = ("classifier", "score", "pre_classifier")  # which a classifier always trains whole


class Delta(NamedTuple):
    """An adapter's effect on a linear layer's output, before any bias: add, then transform."""

    addend: Tensor
    transform: Callable[[Tensor], Tensor] = lambda output: output


# Maps a FusedLinear's input and dropout keys to the deltas of some of its parts, by name.
Adapter: TypeAlias = Callable[[Tensor, Tensor | None], dict[str, Delta]]


class Linear(Layer):
    """The base of the layers whose weights, its named parts, are held in a `WeightFormat`."""

    transposed = False  # in a checkpoint
    is_gate = False  # it weighs experts: it is never quantized, and all-linear leaves it out
    is_router = False  # a gate that chooses among the experts

    def __init__(self, dtype: DType, in_features: int, parts: Mapping[str, int]):
        self.in_features, self.parts = in_features, parts
        # The weight is dense unless other formats take its place: one for all parts, or one each.
        self.dense = Dense(parts, in_features, Tensor((sum(parts.values()), in_features), dtype))
        self.formats: tuple[WeightFormat, ...] = (self.dense,)
        self.biases: dict[str, Tensor] = {}
        self.row_norms: dict[str, Tensor] = {}  # of the frozen weight, for parts with DoRA

    @property
    def weight(self) -> Tensor:
        return self.dense.weight

    @property
    def is_dense(self) -> bool:
        return self.formats == (self.dense,)

    def format_of(self, part: str) -> WeightFormat:
        return next(x for x in self.formats if part in x.parts)

    def prefix(self, attribute: str) -> str:
        return ""  # the parts have names of their own

    def own_slots(self) -> dict[str, ParamSlice]:
        params = {}
        for part in self.parts:
            params[f"{part}.weight"] = self.dense.slot(part)._replace(transposed=self.transposed)
            params |= {f"{part}.bias": ParamSlice.whole(self.biases[part])} if self.biases else {}
        return params


class FusedLinear(Linear):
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
        super().__init__(dtype, in_features, parts)
        self.transposed, self.split_sizes = transposed, split_sizes
        self.biases = {part: Tensor((rows,), dtype) for part, rows in parts.items() if bias}
        self.adapters: tuple[Adapter, ...] = ()

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Sequence[Tensor]:
        # The base matmul is added to the adapters' deltas, and not the reverse: in 16 bits, a small
        # delta would vanish when added to a result that is already rounded.
        sizes = self.parts
        deltas = {part: Delta(zeros((x.shape[0], n), x.dtype)) for part, n in sizes.items()}
        for adapter in self.adapters:
            deltas |= adapter(x, dropout_keys)
        is_padded = self.weight.shape != (sum(sizes.values()), self.in_features)
        if self.adapters or is_padded or not self.is_dense:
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
        if part:
            return self.format_of(part).add_matmul(total, x, [part])
        totals = split(total, [sum(own.parts.values()) for own in self.formats])
        pairs = zip(self.formats, totals, strict=True)
        return concatenate([own.add_matmul(acc, x, list(own.parts)) for own, acc in pairs], -1)

    def pad_for_lora(self, rank: int) -> None:
        """Pad the dense weight to make room for LoRA factors whose ranks add up to `rank`."""
        if 0 < rank <= MAX_FUSED_RANK:
            shape = padded_shape(sum(self.parts.values()), self.in_features, rank)
            self.dense.weight = Tensor(shape, self.weight.dtype)


def linears(model: Layer) -> list[tuple[str, Linear]]:
    return [(path, x) for path, x in model.modules() if isinstance(x, Linear)]


def fused_linears(model: Layer) -> list[tuple[str, FusedLinear]]:
    return [(path, x) for path, x in model.modules() if isinstance(x, FusedLinear)]


def in_head(weight: str) -> bool:
    """Return whether a weight belongs to a classifier's or regressor's own layers."""
    return weight.partition(".")[0] in HEAD_MODULES


class Fp32Linear(Layer):
    """A linear layer on pooled states, which is small and so stays in float32."""

    def __init__(self, in_features: int, out_features: int, bias: bool):
        self.weight = Tensor((out_features, in_features), dtypes.float32)
        self.bias = Tensor((out_features,), dtypes.float32) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        output = linear(x.to(dtypes.float32), self.weight)
        return output if self.bias is None else output + self.bias
