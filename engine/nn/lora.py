"""LoRA and DoRA adapters, with which a layer's weight W acts as W + scale B A."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from engine.graph import dtypes, tape
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.nn.embedding import Embedding, LMHead
from engine.nn.grouped_linear import GroupedLinear, add_grouped_matmul
from engine.nn.layer import ParamSlice
from engine.nn.linear import Delta, FusedLinear
from engine.ops.elementwise import sqrt
from engine.ops.grouped_matmul import GroupedMatmul
from engine.ops.matmul import linear
from engine.ops.noise import keyed_dropout
from engine.ops.routing import Routing
from engine.ops.views import split, zeros
from engine.patterns import first_full_match

# The suffixes that PEFT adds to a layer's path to name an adapter's weights.
A_SUFFIX, B_SUFFIX, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
EMBEDDING_A, EMBEDDING_B = ".lora_embedding_A", ".lora_embedding_B"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
NORM_EPS = 1e-30  # added to a row's squared norm, as a row may be all zeros

T = TypeVar("T")


@dataclass(frozen=True)
class LoraConfig:
    """An adapter's hyperparameters and the weights that it trains, like PEFT's LoraConfig."""

    rank: int
    alpha: float
    targets: tuple[str, ...]  # layers, each by its path or the end of it
    rslora: bool = False
    dropout: float = 0.0
    dora: bool = False
    # Overrides for the layers whose paths end in a match of these regular expressions.
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    saved: tuple[str, ...] = ()  # modules that are trained in full
    # The token ids whose embeddings are trained, by the path of the embedding or LM head.
    token_rows: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    biases: tuple[str, ...] = ()  # the full names of the base model's biases that are trained too

    def rank_of(self, path: str) -> int:
        return _pattern_value(self.rank_pattern, path, self.rank)

    def alpha_of(self, path: str) -> float:
        return _pattern_value(self.alpha_pattern, path, self.alpha)

    def scale_of(self, path: str) -> float:
        alpha, rank = self.alpha_of(path), self.rank_of(path)
        return alpha / (math.sqrt(rank) if self.rslora else rank)


def first_ending(patterns: Iterable[str], path: str) -> int | None:
    """Return the index of the first pattern that matches the end of a layer's path, as in PEFT."""
    return first_full_match(tuple(rf"(.*\.)?({pattern})" for pattern in patterns), path)


def _pattern_value(patterns: Mapping[str, T], path: str, default: T) -> T:
    index = first_ending(patterns, path)
    return default if index is None else list(patterns.values())[index]


class _LoRAFactors:
    """The A and B matrices of layers with the same rank and scale. Their As are one tensor."""

    suffixes = (A_SUFFIX, B_SUFFIX)

    def __init__(
        self, dtype: DType, in_dim: int, out_dims: dict[str, int], config: LoraConfig, site: int
    ):
        first = next(iter(out_dims))
        self.rank, self.scale = config.rank_of(first), config.scale_of(first)
        self.dropout, self.site = config.dropout, site  # the site selects the dropout mask
        self.a = Tensor((self.rank * len(out_dims), in_dim), dtype, requires_grad=True)
        self.b = {x: Tensor((n, self.rank), dtype, requires_grad=True) for x, n in out_dims.items()}

    def apply_dropout(self, x: Tensor, keys: Tensor | None) -> Tensor:
        if not self.dropout or keys is None:
            return x
        return keyed_dropout(x, keys, self.dropout, self.site)

    def lora_a_out(self, x: Tensor) -> Sequence[Tensor]:
        return split(linear(x, self.a) * self.scale, [self.rank] * len(self.b))

    def slots(self) -> Iterator[tuple[str, ParamSlice]]:
        for index, (path, b) in enumerate(self.b.items()):
            shape = (self.rank, static(self.a.shape[1]))
            yield path + self.suffixes[0], ParamSlice(self.a, index * self.rank, shape)
            yield path + self.suffixes[1], ParamSlice.whole(b)


class LoRALinear(_LoRAFactors):
    """A LoRA adapter on some `parts` of a FusedLinear."""

    def __init__(
        self, layer: FusedLinear, path: str, parts: Sequence[str], config: LoraConfig, site: int
    ):
        outputs = {path + part: layer.parts[part] for part in parts}
        super().__init__(layer.weight.dtype, layer.in_features, outputs, config, site)
        self.layer, self.parts = layer, parts

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Delta]:
        a_outs = self.lora_a_out(self.apply_dropout(x, dropout_keys))
        factors = zip(self.parts, a_outs, self.b.values(), strict=True)
        return {part: Delta(linear(a_out, b)) for part, a_out, b in factors}


class DoRALinear(LoRALinear):
    """A DoRA adapter: LoRA, with each row of W + scale B A rescaled to a trained magnitude."""

    def __init__(
        self, layer: FusedLinear, path: str, parts: Sequence[str], config: LoraConfig, site: int
    ):
        super().__init__(layer, path, parts, config, site)
        self.magnitudes = {}  # in float32, as their ratios to the norms are close to 1
        for part in parts:
            shape = (layer.parts[part],)
            layer.row_norms[part] = Tensor(shape, dtypes.float32)
            self.magnitudes[path + part] = Tensor(shape, dtypes.float32, requires_grad=True)

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Delta]:
        deltas, dropped = super().__call__(x, dropout_keys), self.apply_dropout(x, dropout_keys)
        a_parts = split(self.a, [self.rank] * len(self.parts), axis=0)

        def rescale(part: str, gain: Tensor, output: Tensor) -> Tensor:
            # As in PEFT, only what dropout lets through is rescaled.
            kept = output
            if dropped is not x:
                kept = self.layer.add_base(deltas[part].addend, dropped, part)
            return (output + gain * kept).to(output.dtype)

        rescaled = {}
        for part, a, (path, b) in zip(self.parts, a_parts, self.b.items(), strict=True):
            gain = self.magnitudes[path] / self._merged_norms(part, a, b) - 1
            rescaled[part] = Delta(deltas[part].addend, partial(rescale, part, gain))
        return rescaled

    def _merged_norms(self, part: str, a: Tensor, b: Tensor) -> Tensor:
        """Return row norms, without gradient: |w + s bA|² = |w|² + s b·(2 wA' + s bAA')."""
        with tape.no_grad():
            a_w = self.layer.add_base(zeros((self.rank, b.shape[0]), a.dtype), a, part)
            scaled, a32 = self.scale * b.to(dtypes.float32), a.to(dtypes.float32)
            extra = scaled * (2 * a_w.mT + scaled @ (a32 @ a32.mT))
            base_norms = self.layer.row_norms[part]
            return sqrt(base_norms * base_norms + extra.sum(-1) + NORM_EPS)

    def slots(self) -> Iterator[tuple[str, ParamSlice]]:
        yield from super().slots()
        yield from ((path + MAGNITUDE, ParamSlice.whole(x)) for path, x in self.magnitudes.items())


class LoRAExperts:
    """A LoRA adapter on each expert of a GroupedLinear, with its factors in PEFT's order.

    A has each expert's rows in turn. B is the transpose of PEFT's, and has each rank's in turn.
    """

    def __init__(self, layer: GroupedLinear, path: str, config: LoraConfig, site: int):
        self.layer, self.path = layer, path
        self.rank, self.scale = config.rank_of(path), config.scale_of(path)
        self.dropout, self.site = config.dropout, site
        rows, dtype = layer.num_experts * self.rank, layer.weight.dtype
        self.a = Tensor((rows, layer.in_features), dtype, requires_grad=True)
        self.b = Tensor((rows, layer.out_features), dtype, requires_grad=True)

    def __call__(self, x: Tensor, routing: Routing, dropout_keys: Tensor | None) -> Tensor:
        layer, rows = self.layer, x.shape[0]
        if self.dropout and dropout_keys is not None:
            x = keyed_dropout(x, routing.random_keys(dropout_keys), self.dropout, self.site)
        project = GroupedMatmul(self.rank, layer.in_features)
        (a_out,) = project(zeros((rows, self.rank), x.dtype), x, routing.offsets, self.a)
        by_expert = self.b.reshape(self.rank, layer.num_experts, -1).transpose(0, 1)
        output = zeros((rows, layer.out_features), x.dtype)
        return add_grouped_matmul(output, a_out * self.scale, routing, by_expert.flatten(0, 1))

    def slots(self) -> Iterator[tuple[str, ParamSlice]]:
        yield self.path + A_SUFFIX, ParamSlice.whole(self.a)
        yield self.path + B_SUFFIX, ParamSlice.whole(self.b)._replace(transposed=True)


def stacked_b(b: HostArray, num_experts: int) -> HostArray:
    """Return PEFT's B for experts, (out, rank * experts), as each expert's (out, rank) in turn."""
    by_expert = b.reshape(len(b), -1, num_experts).transpose(2, 0, 1)
    return by_expert.reshape(num_experts * len(b), -1)


def unstacked_b(stacked: HostArray, num_experts: int) -> HostArray:
    """Return the inverse of `stacked_b`."""
    by_row = stacked.reshape(num_experts, -1, stacked.shape[1]).transpose(1, 2, 0)
    return by_row.reshape(len(by_row), -1)


class LoRAEmbedding(_LoRAFactors):
    """A LoRA adapter on an embedding. Each token selects a column of A, as a one-hot row would."""

    suffixes = (EMBEDDING_A, EMBEDDING_B)

    def __init__(self, layer: Embedding, path: str, config: LoraConfig, site: int):
        vocab_size, dim = map(static, layer.table.weight.shape)
        super().__init__(layer.table.dtype, vocab_size, {path: dim}, config, site)
        self.layer = layer

    def __call__(self, ids: Tensor) -> Tensor:
        return linear(self.layer.lookup(self.a.mT, ids) * self.scale, *self.b.values())


class LoRAHead(_LoRAFactors):
    """A LoRA adapter on the LM head. It returns scale x A' and B, for the head to multiply."""

    def __init__(self, layer: LMHead, path: str, config: LoraConfig, site: int):
        vocab_size, dim = map(static, layer.table.weight.shape)
        super().__init__(layer.table.dtype, dim, {path: vocab_size}, config, site)

    def __call__(self, hidden: Tensor, dropout_keys: Tensor | None) -> tuple[Tensor, Tensor]:
        (a_out,), (b,) = self.lora_a_out(self.apply_dropout(hidden, dropout_keys)), self.b.values()
        return a_out, b
