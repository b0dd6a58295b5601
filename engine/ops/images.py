"""Convolution, pooling and resizing, on (N, C, H, W)."""

import math
from collections.abc import Sequence

import numpy as np

from engine.graph.dtypes import HostArray
from engine.graph.shapes import fixed, require
from engine.graph.tensor import Tensor
from engine.ops.constants import arange, literal
from engine.ops.elementwise import as_float, where, wide
from engine.ops.public import one_of, public
from engine.ops.reduce import first_largest
from engine.ops.windows import Images, Pair, as_images, grid, pair, patches, sliding

PIXELS = 3  # the axis of `patches`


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
    images = Images.of(input)
    require(weight.ndim == 4, "expected a weight of (out, in / groups, height, width)")
    outputs, inputs, *size = fixed(weight.shape)
    require(images.channels == inputs * groups, f"expected {inputs * groups} channels")
    require(groups > 0 and outputs % groups == 0, "the outputs do not form whole groups")
    require(bias is None or bias.shape == (outputs,), "expected a bias for each output")
    require(min(size) > 0, "the window is empty")
    strides, dilations = pair("stride", stride, 1), pair("dilation", dilation, 1)
    if isinstance(padding, str):
        one_of("padding", padding, "same", "valid")
        if padding == "same" and strides != [1, 1]:
            raise ValueError("padding 'same' needs a stride of 1")
        totals = [d * (n - 1) * (padding == "same") for n, d in zip(size, dilations, strict=True)]
    else:
        totals = [2 * n for n in pair("padding", padding, 0)]
    paddings = [(n // 2, n - n // 2) for n in totals]
    found = patches(input, map(sliding, images.size, size, strides, paddings, dilations))
    *windows, pixels, _ = fixed(found.shape)
    rows, depth = math.prod(windows), pixels * inputs
    found = found.reshape(rows, pixels, groups, inputs).permute(2, 0, 1, 3)
    filters = weight.permute(0, 2, 3, 1).reshape(groups, outputs // groups, depth)
    output = found.reshape(groups, rows, depth) @ filters.mT
    output = output.transpose(0, 1).reshape(*windows, outputs)
    return as_images(output if bias is None else output + bias, input)


def _pooled(
    x: Tensor, size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> list[HostArray]:
    sizes, paddings = pair("kernel_size", size, 1), pair("padding", padding, 0)
    if any(2 * margin > n for margin, n in zip(paddings, sizes, strict=True)):
        raise ValueError(f"the padding {padding} is more than half of the kernel_size {size}")
    strides = sizes if stride is None else pair("stride", stride, 1)
    both_sides, dilations = [(n, n) for n in paddings], pair("dilation", dilation, 1)
    lengths = Images.of(x).size
    return list(map(sliding, lengths, sizes, strides, both_sides, dilations, [ceil_mode] * 2))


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
    windows = _pooled(input, kernel_size, stride, padding, 1, ceil_mode)
    margins = [n * count_include_pad for n in pair("padding", padding, 0)]
    rows, columns = (
        (positions >= -margin) & (positions < length + margin)
        for positions, margin, length in zip(windows, margins, Images.of(input).size, strict=True)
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
    """Among equal pixels, the first gets the gradient."""
    windows = _pooled(input, kernel_size, stride, padding, dilation, ceil_mode)
    found = patches(as_float(input), windows, outside=-math.inf)
    positions = arange(found.shape[PIXELS]).reshape(-1, 1)
    chosen = positions == first_largest(found, PIXELS, keepdim=True)
    return as_images(where(chosen, found, 0).sum(PIXELS), input)


@public
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    def along(length: int, count: int) -> HostArray:
        edges = np.arange(count + 1)[:, None] * length
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        positions = starts + np.arange((ends - starts).max())
        return np.where(positions < ends, positions, -1)

    lengths = Images.of(input).size
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * 2
    require(len(wanted) == 2, "expected a height and a width")
    counts = [length if n is None else n for n, length in zip(wanted, lengths, strict=True)]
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
    one_of("mode", mode, "nearest", "bilinear")
    require(input.ndim == 4, "expected (N, C, H, W)")
    if mode == "nearest" and align_corners is not None:
        raise ValueError("align_corners is for the mode 'bilinear'")
    lengths = np.array(Images.of(input).size)
    if size is not None and scale_factor is None:
        counts = pair("size", size, 1)
        steps = lengths / counts
    elif size is None and scale_factor is not None:
        counts = pair("the scaled size", (lengths * scale_factor).astype(int).tolist(), 1)
        steps = np.ones(2) / scale_factor
    else:
        raise ValueError("expected either size or scale_factor")
    if mode == "nearest":
        found = patches(input, map(_nearest, lengths, counts, steps))
        return as_images(found[:, :, :, 0], input)
    (rows, down), (columns, across) = map(_linear, lengths, counts, steps, [align_corners] * 2)
    found = patches(wide(input), [rows, columns])
    mixed = (found * literal(grid(down, across)[..., None].astype(found.dtype))).sum(PIXELS)
    return as_images(mixed.to(as_float(input).dtype), input)


def _nearest(length: int, count: int, step: float) -> HostArray:
    """In float32, as PyTorch's choice of a pixel depends on that rounding."""
    positions = np.arange(count, dtype=np.float32) * np.float32(step)
    return positions.astype(int).clip(max=length - 1).reshape(-1, 1)


def _linear(
    length: int, count: int, step: float, align_corners: bool | None
) -> tuple[HostArray, HostArray]:
    """Each output's two neighbours, and their weights."""
    if align_corners or count == length:
        centres = np.linspace(0, length - 1, count)
    else:
        centres = np.clip((np.arange(count) + 0.5) * step - 0.5, 0, length - 1)
    first = centres.astype(int)
    neighbours = np.stack([first, np.minimum(first + 1, length - 1)], -1)
    return neighbours, np.stack([1 - (centres - first), centres - first], -1)
