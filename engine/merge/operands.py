"""The inputs of one merged tensor, and the arithmetic that merge methods share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import ArrayLike

from engine.formats.weights import TensorInfo, Weights, chunk_bounds
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import static
from engine.graph.tensor import Tensor
from engine.ops.views import split
from engine.runtime.device_runner import DeviceRunner


def unbind(vector: Tensor) -> tuple[Tensor, ...]:
    return split(vector, [1] * static(vector.shape[0]))


def add_all(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def task_vectors(base: Tensor, models: Sequence[Tensor]) -> list[Tensor]:
    return [model.to(dtypes.float32) - base.to(dtypes.float32) for model in models]


def _weighted_sum(*operands: Tensor) -> list[Tensor]:
    """Sum the second half of `operands`, weighted by the first half."""
    count = len(operands) // 2
    return [add_all([operands[i] * operands[count + i] for i in range(count)])]


def _inner_products(*chunks: Tensor, of_deltas: bool) -> list[Tensor]:
    base, *models = chunks
    rows = task_vectors(base, models) if of_deltas else [x.to(dtypes.float32) for x in chunks]
    return [(a * b).sum(-1) for a, b in combinations_with_replacement(rows, 2)]


@dataclass(frozen=True)
class Operands:
    """One tensor from each input model, with the merge method's parameters for it."""

    tensors: Sequence[tuple[Weights, str]]  # the base first, if the method has one
    result: TensorInfo
    params: Mapping[str, float]  # the method's parameters, for this tensor
    model_params: Sequence[Mapping[str, float]]  # those of each model but the base
    rng: np.random.Generator
    on_device: DeviceRunner

    def per_model(self, parameter: str) -> HostArray:
        return np.array([parameters[parameter] for parameters in self.model_params])

    def chunks(self, *indices: int) -> Iterator[list[HostArray]]:
        """Yield matching rows, along the last axis, of all tensors or of those at `indices`."""
        tensors = [self.tensors[index] for index in indices] or self.tensors
        width = self.result.shape[-1]
        for start, stop in chunk_bounds(self.result.shape):
            yield [weights.rows(name, start, stop).reshape(-1, width) for weights, name in tensors]

    def weighted_sum(self, factors: ArrayLike) -> Iterator[HostArray]:
        """Yield the weighted sum in chunks. Each tensor has one factor, or one for each row."""
        count, start = len(self.tensors), 0
        rows = self.result.size // self.result.shape[-1]
        columns = np.array(factors, np.float32).reshape(count, -1, 1)
        by_row = np.broadcast_to(columns, (count, rows, 1))
        for chunks in self.chunks():
            part, start = by_row[:, start : start + len(chunks[0])], start + len(chunks[0])
            if count == 1 and (part == 1).all():
                yield chunks[0]
            else:
                yield from self.on_device(_weighted_sum, *part, *chunks)

    def inner_products(self, *, of_deltas: bool) -> HostArray:
        """Return the (rows, n, n) Gram matrices of the n tensors, or of the n task vectors."""
        count = len(self.tensors) - of_deltas
        parts = [self.on_device(_inner_products, *x, of_deltas=of_deltas) for x in self.chunks()]
        upper: HostArray = np.concatenate(parts, axis=1).T
        products = np.empty((len(upper), count, count))
        first, second = np.triu_indices(count)
        products[:, first, second] = products[:, second, first] = upper
        return products
