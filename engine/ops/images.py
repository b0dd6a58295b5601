"""Convolution, pooling and resizing, on (N, C, H, W). Each gathers windows of pixels (im2col)."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from engine.graph.dtypes import HostArray
from engine.graph.shapes import fixed, require
from engine.graph.tensor import Tensor
from engine.ops.constants import arange, constant, literal
from engine.ops.elementwise import as_float, where, wide
from engine.ops.indexing import take_rows
from engine.ops.public import check_choice, public
from engine.ops.reduce import first_largest
from engine.ops.views import broadcast, concatenate

PIXELS = 3  # the axis of `patches` that runs over a window
Pair: TypeAlias = int | Sequence[int]  # for the height and the width


def image_size(x: Tensor) -> tuple[int, int]:
    """Return the height and width of an image or of a batch of them."""
    require(x.ndim in (3, 4), "expected (N, C, H, W) or (C, H, W)")
    *_, height, width = fixed(x.shape)
    require(height > 0 and width > 0, "the images have no pixels")
    return height, width


def pair(name: str, value: Pair, least: int) -> list[int]:
    values = np.ravel(value)
    if values.dtype.kind not in "iu" or len(values) not in (1, 2) or values.min() < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return [int(values[0]), int(values[-1])]


def sliding(
    length: int,
    size: int,
    stride: int,
    padding: tuple[int, int],
    dilation: int = 1,
    ceil_mode: bool = False,
) -> HostArray:
    """Return the positions that each window covers along one axis, as (windows, size)."""
    room = length + sum(padding) - dilation * (size - 1) - 1
    count = (room + (stride - 1) * ceil_mode) // stride + 1
    if ceil_mode and (count - 1) * stride >= length + padding[0]:
        count -= 1  # none may start in the far padding
    require(count > 0, "the window is larger than the padded image")
    return np.arange(count)[:, None] * stride + np.arange(size) * dilation - padding[0]


def grid(rows: HostArray, columns: HostArray, combine: np.ufunc = np.multiply) -> HostArray:
    """Combine values along each axis into a value for each pixel: (down, across, pixels)."""
    combined = combine(rows[:, None, :, None], columns[None, :, None, :])
    return np.reshape(combined, (len(rows), len(columns), -1))


def patches(x: Tensor, windows: Iterable[HostArray], outside: float = 0) -> Tensor:
    """Gather each window's pixels, as (images, windows down, windows across, pixels, channels)."""
    (height, width), (rows, columns) = image_size(x), windows
    count, channels = math.prod(fixed(x.shape[:-3])), x.shape[-3]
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
    """Convert (images, height, width, channels) back to the axes of `like`."""
    y = y.permute(0, 3, 1, 2)
    return y.reshape(y.shape[-like.ndim :])


@public
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    lengths = image_size(input)
    require(weight.ndim == 4, "expected a weight of (out, in / groups, height, width)")
    outputs, inputs, *size = fixed(weight.shape)
    require(input.shape[-3] == inputs * groups, f"expected {inputs * groups} channels")
    require(groups > 0 and outputs % groups == 0, "the outputs do not form whole groups")
    require(bias is None or bias.shape == (outputs,), "expected a bias for each output")
    require(min(size) > 0, "the window is empty")
    strides, dilations = pair("stride", stride, 1), pair("dilation", dilation, 1)
    if isinstance(padding, str):
        check_choice("padding", padding, "same", "valid")
        if padding == "same" and strides != [1, 1]:
            raise ValueError("padding 'same' needs a stride of 1")
        totals = [d * (n - 1) * (padding == "same") for n, d in zip(size, dilations, strict=True)]
    else:
        totals = [2 * n for n in pair("padding", padding, 0)]
    paddings = [(n // 2, n - n // 2) for n in totals]
    gathered = patches(input, map(sliding, lengths, size, strides, paddings, dilations))
    *windows, pixels, _ = fixed(gathered.shape)
    rows, depth = math.prod(windows), pixels * inputs
    gathered = gathered.reshape(rows, pixels, groups, inputs).permute(2, 0, 1, 3)
    filters = weight.permute(0, 2, 3, 1).reshape(groups, outputs // groups, depth)
    output = gathered.reshape(groups, rows, depth) @ filters.mT
    output = output.transpose(0, 1).reshape(*windows, outputs)
    return as_images(output if bias is None else output + bias, input)


def _pool_windows(
    x: Tensor, size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> list[HostArray]:
    sizes, paddings = pair("kernel_size", size, 1), pair("padding", padding, 0)
    if any(2 * margin > n for margin, n in zip(paddings, sizes, strict=True)):
        raise ValueError(f"the padding {padding} is more than half of the kernel_size {size}")
    strides = sizes if stride is None else pair("stride", stride, 1)
    both_sides, dilations = [(n, n) for n in paddings], pair("dilation", dilation, 1)
    return list(map(sliding, image_size(x), sizes, strides, both_sides, dilations, [ceil_mode] * 2))


def _averages(x: Tensor, windows: Sequence[HostArray], counts: HostArray) -> Tensor:
    totals = patches(wide(x), windows).sum(PIXELS)
    averages = totals / literal(counts[..., None].astype(totals.dtype))
    return as_images(averages.to(as_float(x).dtype), x)


@public
def avg_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    windows = _pool_windows(input, kernel_size, stride, padding, 1, ceil_mode)
    margins = [n * count_include_pad for n in pair("padding", padding, 0)]
    rows, columns = (
        (positions >= -margin) & (positions < length + margin)
        for positions, margin, length in zip(windows, margins, image_size(input), strict=True)
    )
    if divisor_override == 0:
        raise ValueError("divisor_override cannot be 0")
    return _averages(input, windows, np.array(divisor_override or grid(rows, columns).sum(-1)))


@public
def max_pool2d(
    input: Tensor,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Take the maximum of each window. Among equal pixels, the first gets the gradient."""
    windows = _pool_windows(input, kernel_size, stride, padding, dilation, ceil_mode)
    gathered = patches(as_float(input), windows, outside=-math.inf)
    positions = arange(gathered.shape[PIXELS]).reshape(-1, 1)
    chosen = positions == first_largest(gathered, PIXELS, keepdim=True)
    return as_images(where(chosen, gathered, 0).sum(PIXELS), input)


@public
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    def along(length: int, count: int) -> HostArray:
        edges = np.arange(count + 1)[:, None] * length
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        positions = starts + np.arange((ends - starts).max())
        return np.where(positions < ends, positions, -1)

    lengths = image_size(input)
    requested = output_size if isinstance(output_size, Sequence) else [output_size] * 2
    require(len(requested) == 2, "expected a height and a width")
    counts = [length if n is None else n for n, length in zip(requested, lengths, strict=True)]
    rows, columns = map(along, lengths, pair("output_size", counts, 1))
    return _averages(input, [rows, columns], grid(rows >= 0, columns >= 0).sum(-1))


@public
def interpolate(
    input: Tensor,
    size: Pair | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    check_choice("mode", mode, "nearest", "bilinear")
    require(input.ndim == 4, "expected (N, C, H, W)")
    if mode == "nearest" and align_corners is not None:
        raise ValueError("align_corners is for the mode 'bilinear'")
    lengths = np.array(image_size(input))
    if size is not None and scale_factor is None:
        counts = pair("size", size, 1)
        steps = lengths / counts
    elif size is None and scale_factor is not None:
        counts = pair("the scaled size", (lengths * scale_factor).astype(int).tolist(), 1)
        steps = np.ones(2) / scale_factor
    else:
        raise ValueError("expected either size or scale_factor")
    if mode == "nearest":
        gathered = patches(input, map(_nearest, lengths, counts, steps))
        return as_images(gathered[:, :, :, 0], input)
    (rows, down), (columns, across) = map(_linear, lengths, counts, steps, [align_corners] * 2)
    gathered = patches(wide(input), [rows, columns])
    mixed = (gathered * literal(grid(down, across)[..., None].astype(gathered.dtype))).sum(PIXELS)
    return as_images(mixed.to(as_float(input).dtype), input)


def _nearest(length: int, count: int, step: float) -> HostArray:
    """Return each output's nearest pixel, computed in float32 to round as PyTorch does."""
    positions = np.arange(count, dtype=np.float32) * np.float32(step)
    return positions.astype(int).clip(max=length - 1).reshape(-1, 1)


def _linear(
    length: int, count: int, step: float, align_corners: bool | None
) -> tuple[HostArray, HostArray]:
    """Return the two neighboring pixels of each output, and their weights."""
    if align_corners or count == length:
        centers = np.linspace(0, length - 1, count)
    else:
        centers = np.clip((np.arange(count) + 0.5) * step - 0.5, 0, length - 1)
    first = centers.astype(int)
    neighbors = np.stack([first, np.minimum(first + 1, length - 1)], -1)
    return neighbors, np.stack([1 - (centers - first), centers - first], -1)
