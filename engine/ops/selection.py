"""Indexing by slices and index tensors. Unlike the kernels, these ops check every index."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from engine.graph import dtypes, shapes
from engine.graph.shapes import Dim, caller_location, fixed, require, static
from engine.graph.tensor import Tensor
from engine.ops.constants import arange, literal
from engine.ops.elementwise import detach, where
from engine.ops.host import runtime_check
from engine.ops.indexing import take_rows
from engine.ops.public import public
from engine.ops.views import narrow, permute


def check_index(index: Tensor, length: int, what: str = "an index", wrap: bool = False) -> Tensor:
    """Check the bounds of indices and return them as int32. `wrap` allows negative ones."""
    require(index.dtype in dtypes.INTEGERS, f"{what} must be an integer")
    require(length > 0 or 0 in index.shape, "there is nothing to pick from")
    least = -length if wrap else 0
    inside = (least <= index) & (index < length)
    runtime_check(inside, IndexError, f"{what} is not within {least} to {length - 1}")
    return where(inside, where(index < 0, index + length, index), 0).to(dtypes.int32)


def take(x: Tensor, indices: Mapping[int, Tensor], position: int) -> Tensor:
    """Index several axes at once. The indices' broadcast axes go at `position` in the result."""
    shape, others = fixed(x.shape), [axis for axis in range(x.ndim) if axis not in indices]
    rows, rest = math.prod(shape[axis] for axis in indices), [shape[axis] for axis in others]
    require(rows < 2**31, "there are too many elements to pick from")
    picked = fixed(shapes.broadcast_shapes(*(index.shape for index in indices.values())))
    (_, row), *later = indices.items()
    for axis, index in later:
        row = row * shape[axis] + index
    table = permute(x, *indices, *others).reshape(rows, math.prod(rest))
    taken = take_rows(table, row.reshape(math.prod(picked))).reshape(*picked, *rest)
    axes = list(range(len(picked), taken.ndim))
    return permute(taken, *axes[:position], *range(len(picked)), *axes[position:])


@public
def index(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """Return x[key] as PyTorch does, except that masks are refused and negative steps allowed."""
    shape: list[Dim] = []
    indices: dict[int, Tensor] = {}
    axis = 0
    for part in _expand_key(key, x):
        if part is None:
            shape.append(1)
            continue
        if isinstance(part, slice):
            if part != slice(None):  # which needs no size
                x = _sliced(x, axis, range(static(x.shape[axis]))[part])
            shape.append(x.shape[axis])
            axis += 1
            continue
        length = static(x.shape[axis])
        if isinstance(part, Tensor):
            indices[len(shape)] = check_index(part, length, wrap=True)
            shape.append(length)
        elif isinstance(part, list | tuple | np.ndarray):
            indices[len(shape)] = literal(_wrap_indices(np.asarray(part), length).astype(np.int32))
            shape.append(length)
        else:
            x = narrow(x, axis, int(_wrap_indices(np.array(operator.index(part)), length)), 1)
        axis += 1
    if not indices:
        return x.reshape(shape)
    are_adjacent = max(indices) - min(indices) < len(indices)
    return take(x.reshape(shape), indices, min(indices) if are_adjacent else 0)


def _expand_key(key: Sequence[Any], x: Tensor) -> list[Any]:
    """Expand the key's ellipsis, or its end, with a full slice for each axis that it leaves out."""
    for part in key:
        if isinstance(part, bool) or getattr(part, "dtype", None) == dtypes.boolean:
            raise TypeError("a mask would make the shape depend on the values; use ops.where")
    ellipses = [n for n, part in enumerate(key) if part is Ellipsis]
    missing = x.ndim - sum(part is not None and part is not Ellipsis for part in key)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for {x.spec}, at {caller_location()}")
    at = ellipses[0] if ellipses else len(key)
    return [*key[:at], *[slice(None)] * missing, *key[at + 1 :]]


def _wrap_indices(positions: dtypes.HostArray, length: int) -> dtypes.HostArray:
    if positions.size and positions.dtype.kind not in "iu":
        raise TypeError(f"an index must be an integer, not {positions.dtype}")
    if (outside := positions[(positions < -length) | (positions >= length)]).size:
        raise IndexError(f"no index {outside[0]} on an axis of {length}, at {caller_location()}")
    return np.where(positions < 0, positions.astype(np.int64) + length, positions)


def _sliced(x: Tensor, axis: int, positions: range) -> Tensor:
    if positions.step == 1 or len(positions) <= 1:
        return narrow(x, axis, positions.start if positions else 0, len(positions))
    return take(x, {axis: positions.start + positions.step * arange(len(positions))}, axis)


@public
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Gather along an axis as PyTorch does: output[i][j] = input[i][index[i][j]] for `dim` 1."""
    require(0 < input.ndim == index.ndim, "the index must have as many axes as the input")
    dim, indices = shapes.normalize_axis(dim, input.ndim), {}
    lengths = zip(fixed(input.shape), fixed(index.shape), strict=True)
    for axis, (length, count) in enumerate(lengths):
        require(axis == dim or count <= length, f"the index is longer on axis {axis}")
        own = arange(count).reshape(count, *[1] * (index.ndim - axis - 1))
        indices[axis] = check_index(index, length) if axis == dim else own
    return take(input, indices, 0)


def without_gradient_for(padding: int | None, ids: Tensor, rows: Tensor) -> Tensor:
    if padding is None or not rows.requires_grad:
        return rows
    return where(ids.reshape(*ids.shape, 1) == padding, detach(rows), rows)


@public
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    require(weight.ndim == 2, "the weight must be a matrix")
    rows = static(weight.shape[0])
    padding = None if padding_idx is None else int(_wrap_indices(np.array(padding_idx), rows))
    embedded = take(weight, {0: check_index(input, rows, "an id")}, 0)
    return without_gradient_for(padding, input, embedded)
