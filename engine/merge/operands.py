"""One tensor of several models, and the arithmetic that most methods need of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import ArrayLike

from engine.formats.weights import Form, Weights, spans
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.ops.views import split
from engine.runtime.offload import Offload


def entries(vector: Tensor) -> tuple[Tensor, ...]:
    return split(vector, [1] * static(vector.shape[0]))


def total(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def changes(base: Tensor, models: Sequence[Tensor]) -> list[Tensor]:
    return [model.to(dtypes.float32) - base.to(dtypes.float32) for model in models]


def _weighted_sum(*operands: Tensor) -> list[Tensor]:
    """Of the second half of `operands`, with the first half for factors."""
    count = len(operands) // 2
    return [total([operands[i] * operands[count + i] for i in range(count)])]


def _inner_products(*pieces: Tensor, of_changes: bool) -> list[Tensor]:
    rows = changes(pieces[0], pieces[1:]) if of_changes else [x.to(dtypes.float32) for x in pieces]
    return [(a * b).sum(-1) for a, b in combinations_with_replacement(rows, 2)]


@dataclass(frozen=True)
class Operands:
    tensors: Sequence[tuple[Weights, str]]  # the base first, if the method has one
    result: Form
    shared: Mapping[str, float]  # the method's parameters, for this tensor
    own: Sequence[Mapping[str, float]]  # those of each model but the base
    random: np.random.Generator
    offload: Offload

    def each(self, parameter: str) -> HostArray:
        return np.array([parameters[parameter] for parameters in self.own])

    def pieces(self, *chosen: int) -> Iterator[list[HostArray]]:
        """The same rows of each tensor, or of the chosen ones. A vector is a single row."""
        tensors = [self.tensors[index] for index in chosen] or self.tensors
        for span in spans(self.result.shape):
            yield [np.atleast_2d(weights.rows(name, *span)) for weights, name in tensors]

    def weighted_sum(self, factors: ArrayLike) -> Iterator[HostArray]:
        """Each tensor has one factor, or one for each of its rows."""
        count, start = len(self.tensors), 0
        rows = self.result.size // self.result.shape[-1]
        by_row = np.broadcast_to(
            np.array(factors, np.float32).reshape(count, -1, 1), (count, rows, 1)
        )
        for pieces in self.pieces():
            part, start = by_row[:, start : start + len(pieces[0])], start + len(pieces[0])
            if count == 1 and (part == 1).all():
                yield pieces[0]
            else:
                yield from self.offload(_weighted_sum, *part, *pieces)

    def inner_products(self, *, of_changes: bool) -> HostArray:
        """(rows, n, n), of the n tensors or of the n changes from the base."""
        count = len(self.tensors) - of_changes
        parts = [self.offload(_inner_products, *x, of_changes=of_changes) for x in self.pieces()]
        upper: HostArray = np.concatenate(parts, axis=1).T
        products = np.empty((len(upper), count, count))
        first, second = np.triu_indices(count)
        products[:, first, second] = products[:, second, first] = upper
        return products
