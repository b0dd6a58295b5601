"""Tensor shapes. A dimension may be a name (symbolic), so that one trace serves any batch."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from traceback import walk_stack
from typing import NamedTuple, TypeAlias

from engine.graph.dtypes import DType

Dim: TypeAlias = int | str
Shape: TypeAlias = tuple[Dim, ...]
Sizes: TypeAlias = Mapping[str, int]


class ShapeError(ValueError):
    """The error for operands whose shapes or dtypes do not suit an op."""

    def __init__(self, reason: str, call: str = ""):
        super().__init__(f"{call}: {reason}, at {caller_location()}" if call else reason)
        self.reason = reason

    def of(self, op: str, operands: Iterable["Spec"]) -> "ShapeError":
        """Return the same error, reported for a call of `op` on these operands."""
        return ShapeError(self.reason, f"{op}({', '.join(map(str, operands))})")


def caller_location() -> str:
    """Return the file and line of the innermost caller outside the engine."""
    for frame, line in walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("engine", "contextlib"):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"


class Spec(NamedTuple):
    """The shape and dtype of a value, which are known before it is computed."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"

    def nbytes(self, sizes: Sizes) -> int:
        return math.prod(concrete(self.shape, sizes)) * self.dtype.itemsize


# A kernel's working memory. A function is called once, with the largest sizes.
Scratch: TypeAlias = Spec | Callable[[Sizes], Spec]


@cache
def factored(dim: str) -> tuple[int, str]:
    """Return the factor and the name of a symbolic dimension, such as "tokens" or "8*tokens"."""
    factor, _, name = dim.rpartition("*")
    return int(factor or 1), name


def multiple(dim: Dim, factor: int) -> Dim:
    """Return a dimension that is `factor` times as long as another."""
    if not isinstance(dim, str) or factor == 1:
        return dim * factor
    own, name = factored(dim)
    return f"{own * factor}*{name}"


def concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple([_size_of(dim, sizes) if isinstance(dim, str) else dim for dim in shape])


def _size_of(dim: str, sizes: Sizes) -> int:
    factor, name = factored(dim)
    return factor * sizes[name]


def static(dim: Dim) -> int:
    """Return a dimension as a number, or raise ShapeError if it is symbolic."""
    if isinstance(dim, str):
        raise ShapeError(f"the dimension '{dim}' must be a fixed number here")
    return dim


def fixed(shape: Shape) -> tuple[int, ...]:
    return tuple(map(static, shape))


def normalize_axis(dim: int, rank: int) -> int:
    """Return `dim` as a non-negative axis. As in PyTorch, a scalar has the axis 0."""
    require(-max(rank, 1) <= dim < max(rank, 1), f"there is no axis {dim}")
    return dim % max(rank, 1)


def volume(shape: Shape) -> tuple[int, list[str]]:
    """Return the number of elements, as a constant factor and the names that multiply it."""
    parts = [factored(dim) if isinstance(dim, str) else (dim, "") for dim in shape]
    return math.prod(factor for factor, _ in parts), sorted(name for _, name in parts if name)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(dims) - {1}
        if len(distinct) > 1:
            raise ShapeError("the shapes do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Return whether `shape` can be broadcast to `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(dim in (1, size) for dim, size in pairs)


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ShapeError(message)
