"""Low-rank adapters: a layer's weight W acts as W + scale B A."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from engine.graph import dtypes, tape
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.nn.component import Slot
from engine.nn.layers import Change, Projections
from engine.nn.tables import Embedding, Head
from engine.ops.elementwise import sqrt
from engine.ops.noise import keyed_dropout
from engine.ops.products import linear
from engine.ops.views import split, zeros
from engine.patterns import first_full_match

# What PEFT adds to a layer's path, to name an adapter's weights.
A_SUFFIX, B_SUFFIX, MAGNITUDE = ".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"
EMBEDDING_A, EMBEDDING_B = ".lora_embedding_A", ".lora_embedding_B"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
LEAST_SQUARE = 1e-30  # of a row's length, as a row may be all zeros

T = TypeVar("T")


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # layers, each by its path or the end of it
    rslora: bool = False
    dropout: float = 0.0
    dora: bool = False
    # For the layers whose paths end in a match of these regular expressions.
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    saved: tuple[str, ...] = ()  # modules that are trained whole
    token_rows: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # trained, by table
    biases: tuple[str, ...] = ()  # of the base model, that are trained too, by their full names

    def rank_of(self, path: str) -> int:
        return _first_match(self.rank_pattern, path, self.rank)

    def scale_of(self, path: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, path, self.alpha), self.rank_of(path)
        return alpha / (math.sqrt(rank) if self.rslora else rank)


def first_ending(patterns: Iterable[str], path: str) -> int | None:
    """The index of the first pattern that matches the end of a layer's path, as in PEFT."""
    return first_full_match(tuple(rf"(.*\.)?({pattern})" for pattern in patterns), path)


def _first_match(patterns: Mapping[str, T], path: str, default: T) -> T:
    index = first_ending(patterns, path)
    return default if index is None else list(patterns.values())[index]


class _Factors:
    """The A and B of some layers that have one rank and one scale. Their As are joined."""

    def __init__(
        self,
        like: Tensor,
        inputs: int,
        outputs: Mapping[str, int],
        settings: LoraSettings,
        site: int,
    ):
        first = next(iter(outputs))
        self.rank, self.scale = settings.rank_of(first), settings.scale_of(first)
        self.dropout, self.site = settings.dropout, site
        self.a = Tensor((self.rank * len(outputs), inputs), like.dtype, requires_grad=True)
        self.b = {
            path: Tensor((rows, self.rank), like.dtype, requires_grad=True)
            for path, rows in outputs.items()
        }

    def dropped(self, x: Tensor, keys: Tensor | None) -> Tensor:
        return (
            keyed_dropout(x, keys, self.dropout, self.site)
            if self.dropout and keys is not None
            else x
        )

    def lows(self, x: Tensor) -> Sequence[Tensor]:
        return split(linear(x, self.a) * self.scale, [self.rank] * len(self.b))

    def slots(self, suffixes: Sequence[str] = (A_SUFFIX, B_SUFFIX)) -> Iterator[tuple[str, Slot]]:
        for index, (path, b) in enumerate(self.b.items()):
            shape = (self.rank, static(self.a.shape[1]))
            yield path + suffixes[0], Slot(self.a, index * self.rank, shape)
            yield path + suffixes[1], Slot.whole(b)


class LowRank(_Factors):
    """For some `parts` of joined projections."""

    def __init__(
        self, layer: Projections, path: str, parts: Sequence[str], settings: LoraSettings, site: int
    ):
        outputs = {path + part: layer.outputs[part] for part in parts}
        super().__init__(layer.weight, layer.inputs, outputs, settings, site)
        self.layer, self.parts = layer, parts

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Change]:
        factors = zip(
            self.parts, self.lows(self.dropped(x, dropout_keys)), self.b.values(), strict=True
        )
        return {part: Change(linear(low, b)) for part, low, b in factors}


class Dora(LowRank):
    """Also scales each row of W + scale B A to a length that is trained."""

    def __init__(
        self, layer: Projections, path: str, parts: Sequence[str], settings: LoraSettings, site: int
    ):
        super().__init__(layer, path, parts, settings, site)
        self.magnitudes = {}  # in float32, as their ratios to the lengths are close to 1
        for part in parts:
            shape = (layer.outputs[part],)
            layer.row_lengths[part] = Tensor(shape, dtypes.float32)
            self.magnitudes[path + part] = Tensor(shape, dtypes.float32, requires_grad=True)

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Change]:
        changes, seen = super().__call__(x, dropout_keys), self.dropped(x, dropout_keys)
        a_of_each = split(self.a, [self.rank] * len(self.parts), axis=0)

        def rescale(part: str, growth: Tensor, output: Tensor) -> Tensor:
            # As in PEFT, only what dropout lets through is rescaled.
            passed = output
            if seen is not x:
                passed = self.layer.add_product(changes[part].added, seen, part)
            return (output + growth * passed).to(output.dtype)

        rescaled = {}
        for part, a, (path, b) in zip(self.parts, a_of_each, self.b.items(), strict=True):
            growth = self.magnitudes[path] / self._lengths(part, a, b) - 1
            rescaled[part] = Change(changes[part].added, partial(rescale, part, growth))
        return rescaled

    def _lengths(self, part: str, a: Tensor, b: Tensor) -> Tensor:
        """A constant to the backward pass. |w + s bA|² = |w|² + s b·(2 wA' + s bAA')."""
        with tape.no_grad():
            along = self.layer.add_product(zeros((self.rank, b.shape[0]), a.dtype), a, part)
            scaled, wide = self.scale * b.to(dtypes.float32), a.to(dtypes.float32)
            growth = scaled * (2 * along.mT + scaled @ (wide @ wide.mT))
            frozen = self.layer.row_lengths[part]
            return sqrt(frozen * frozen + growth.sum(-1) + LEAST_SQUARE)

    def slots(self, suffixes: Sequence[str] = (A_SUFFIX, B_SUFFIX)) -> Iterator[tuple[str, Slot]]:
        yield from super().slots(suffixes)
        yield from ((path + MAGNITUDE, Slot.whole(x)) for path, x in self.magnitudes.items())


class EmbeddingLowRank(_Factors):
    """A token picks a column of A, as if the table were a linear layer on one-hot rows."""

    def __init__(self, layer: Embedding, path: str, settings: LoraSettings, site: int):
        rows, width = map(static, layer.table.weight.shape)
        super().__init__(layer.table.weight, rows, {path: width}, settings, site)
        self.layer = layer

    def __call__(self, ids: Tensor) -> Tensor:
        return linear(self.layer.look_up(self.a.mT, ids) * self.scale, *self.b.values())

    def slots(
        self, suffixes: Sequence[str] = (EMBEDDING_A, EMBEDDING_B)
    ) -> Iterator[tuple[str, Slot]]:
        return super().slots(suffixes)


class HeadLowRank(_Factors):
    def __init__(self, layer: Head, path: str, settings: LoraSettings, site: int):
        rows, width = map(static, layer.table.weight.shape)
        super().__init__(layer.table.weight, width, {path: rows}, settings, site)

    def __call__(self, hidden: Tensor, dropout_keys: Tensor | None) -> tuple[Tensor, Tensor]:
        (low,), (b,) = self.lows(self.dropped(hidden, dropout_keys)), self.b.values()
        return low, b
