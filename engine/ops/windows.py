"""Windows on images. Convolution, pooling and resizing differ in which pixels each one holds."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from engine.graph.dtypes import HostArray
from engine.graph.shapes import fixed, require
from engine.graph.tensor import Tensor
from engine.ops.constants import arange, constant, literal
from engine.ops.elementwise import where
from engine.ops.indexing import take_rows
from engine.ops.views import broadcast, concatenate

Pair: TypeAlias = int | Sequence[int]  # for the height and the width


class Images(NamedTuple):
    number: int
    channels: int
    size: tuple[int, int]

    @staticmethod
    def of(x: Tensor) -> "Images":
        require(x.ndim in (3, 4), "expected (N, C, H, W) or (C, H, W)")
        *batch, channels, height, width = fixed(x.shape)
        require(height > 0 and width > 0, "the images have no pixels")
        return Images(math.prod(batch), channels, (height, width))


def pair(name: str, value: Pair, least: int) -> list[int]:
    values = np.ravel(value)
    if values.dtype.kind not in "iu" or len(values) not in (1, 2) or values.min() < least:
        raise ValueError(f"{name} must be one or two whole numbers from {least}, not {value!r}")
    return [int(values[0]), int(values[-1])]


def sliding(
    length: int,
    size: int,
    stride: int,
    padding: tuple[int, int],
    dilation: int = 1,
    ceil_mode: bool = False,
) -> HostArray:
    """The positions along one axis that each window holds: (windows, size)."""
    room = length + sum(padding) - dilation * (size - 1) - 1
    count = (room + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= length + padding[0]:
        count -= 1  # none may start in the far padding
    require(count > 0, "the window is larger than the padded image")
    return np.arange(count)[:, None] * stride + np.arange(size) * dilation - padding[0]


def grid(rows: HostArray, columns: HostArray, combine: np.ufunc = np.multiply) -> HostArray:
    """From values along each axis, those of the pixels: (windows down, windows across, pixels)."""
    combined = combine(rows[:, None, :, None], columns[None, :, None, :])
    return np.reshape(combined, (len(rows), len(columns), -1))


def patches(x: Tensor, windows: Iterable[HostArray], outside: float = 0) -> Tensor:
    """Each window's pixels: (images, windows down, windows across, pixels, channels)."""
    (count, channels, (height, width)), (rows, columns) = Images.of(x), windows
    pixels = count * height * width
    require(pixels < 2**31, "there are too many pixels")
    table = x.reshape(count, channels, height, width).permute(0, 2, 3, 1).reshape(pixels, channels)
    inside = grid((rows >= 0) & (rows < height), (columns >= 0) & (columns < width))
    offsets = literal(np.where(inside, grid(rows * width, columns, np.add), -1).astype(np.int32))
    index = arange(count).reshape(count, 1, 1, 1) * (height * width) + offsets
    if not inside.all():
        table = concatenate([table, broadcast(constant(outside, x.dtype), (1, channels))])
        index = where(offsets < 0, pixels, index)
    return take_rows(table, index.flatten()).reshape(*index.shape, channels)


def as_images(y: Tensor, like: Tensor) -> Tensor:
    """From (images, height, width, channels) back to the axes of `like`."""
    y = y.permute(0, 3, 1, 2)
    return y.reshape(y.shape[-like.ndim :])
