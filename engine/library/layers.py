"""Layers whose parameter names, initialization and shapes match `torch.nn`'s."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from engine import ops
from engine.graph.tensor import Tensor
from engine.library.module import Module
from engine.ops.host import GuardedAttr
from engine.ops.images import Pair, pair
from engine.ops.noise import generator
from engine.runtime.devices import Device
from engine.runtime.eager import tensor


def _parameter(values: ArrayLike, device: Device, dtype: DTypeLike) -> Tensor:
    return tensor(np.asarray(values).astype(dtype), requires_grad=True, device=device)


class _Affine(Module):
    def __init__(self, shape: tuple[int, ...], bias: bool, device: Device, dtype: DTypeLike):
        bound = 1 / math.sqrt(max(math.prod(shape[1:]), 1))
        uniform = partial(generator.uniform, -bound, bound)
        self.weight = _parameter(uniform(shape), device, dtype)
        self.bias = _parameter(uniform(shape[:1]), device, dtype) if bias else None


class Linear(_Affine):
    """An affine layer, like `torch.nn.Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Device = "cpu",
        dtype: DTypeLike = np.float32,
    ):
        super().__init__((out_features, in_features), bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.weight, self.bias)


class Conv2d(_Affine):
    """A 2D convolution, like `torch.nn.Conv2d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Device = "cpu",
        dtype: DTypeLike = np.float32,
    ):
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide {in_channels} and {out_channels}")
        shape = (out_channels, in_channels // groups, *pair("kernel_size", kernel_size, 1))
        super().__init__(shape, bias, device, dtype)
        self._settings = stride, padding, dilation, groups

    def forward(self, input: Tensor) -> Tensor:
        return ops.conv2d(input, self.weight, self.bias, *self._settings)


class Embedding(Module):
    """A lookup table of vectors, like `torch.nn.Embedding`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Device = "cpu",
        dtype: DTypeLike = np.float32,
    ):
        rows = generator.normal(size=(num_embeddings, embedding_dim))
        if padding_idx is not None:
            rows[padding_idx] = 0
        self.weight, self._padding = _parameter(rows, device, dtype), padding_idx

    def forward(self, input: Tensor) -> Tensor:
        return ops.embedding(input, self.weight, self._padding)


class RMSNorm(Module):
    """Root-mean-square normalization, like `torch.nn.RMSNorm`."""

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float | None = None,
        *,
        device: Device = "cpu",
        dtype: DTypeLike = np.float32,
    ):
        self.weight, self._eps = _parameter(np.ones(normalized_shape), device, dtype), eps
        self._shape = normalized_shape

    def forward(self, input: Tensor) -> Tensor:
        return ops.rms_norm(input, self._shape, self.weight, self._eps)


class LayerNorm(Module):
    """Layer normalization, like `torch.nn.LayerNorm`."""

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float = 1e-5,
        *,
        device: Device = "cpu",
        dtype: DTypeLike = np.float32,
    ):
        self.weight = _parameter(np.ones(normalized_shape), device, dtype)
        self.bias = _parameter(np.zeros(normalized_shape), device, dtype)
        self._shape, self._eps = normalized_shape, eps

    def forward(self, input: Tensor) -> Tensor:
        return ops.layer_norm(input, self._shape, self.weight, self.bias, self._eps)


class Dropout(Module):
    """A layer that zeroes elements with probability `p` in training, like `torch.nn.Dropout`."""

    p = GuardedAttr(0.5)

    def __init__(self, p: float = 0.5):
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return ops.dropout(input, self.p, self.training)


class Sequential(Module):
    """A chain of modules, or of any functions of one value, that are applied in turn."""

    def __init__(self, *layers: Callable[[Any], Any]):
        vars(self).update((str(number), layer) for number, layer in enumerate(layers))
        self._count = len(layers)

    def __getitem__(self, index: int | slice) -> Any:
        layers = [getattr(self, str(number)) for number in range(self._count)]
        return Sequential(*layers[index]) if isinstance(index, slice) else layers[index]

    def forward(self, input: Any) -> Any:
        for number in range(self._count):
            input = self[number](input)
        return input
