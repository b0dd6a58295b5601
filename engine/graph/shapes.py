"""Shapes, whose dimensions may be named instead of known, so that one trace serves any batch."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from engine.graph.dtypes import DType

Dim: TypeAlias = int | str
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[str, int]


class ShapeError(ValueError):
    """An op was given operands that do not fit together."""


class Spec(NamedTuple):
    """What is known of a value before it is computed."""

    shape: Shape
    dtype: DType

    def nbytes(self, sizes: Sizes) -> int:
        return math.prod(concrete(self.shape, sizes)) * self.dtype.itemsize


def concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple([sizes[dim] if isinstance(dim, str) else dim for dim in shape])


def static(dim: Dim) -> int:
    """A dimension that must be known while tracing."""
    if isinstance(dim, str):
        raise ShapeError(f"the dimension '{dim}' must be a fixed number here")
    return dim


def volume(shape: Shape) -> tuple[int, list[str]]:
    """The number of elements, as a factor and the names that multiply it."""
    factor = math.prod(dim for dim in shape if isinstance(dim, int))
    return factor, sorted(dim for dim in shape if isinstance(dim, str))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(dims) - {1}
        if len(distinct) > 1:
            raise ShapeError("the shapes do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ShapeError(message)
