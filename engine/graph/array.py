"""Device arrays: strided views of blocks of memory. A dense array is row-major without gaps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from engine.graph.dtypes import DType, HostArray


class Device(Protocol):
    """The part of a back end that allocates and transfers data."""

    name: str

    def allocate(self, nbytes: int) -> Memory:
        """Allocate a block of zeros."""

    def borrow(self, nbytes: int) -> Memory:
        """Return an uninitialized block from a cache, to which it goes back when it is dropped."""

    def write(self, array: Array, values: HostArray) -> None:
        """Copy host values into a dense array, converting them to its dtype."""

    def read(self, array: Array) -> HostArray:
        """Copy a dense array to the host."""

    def copy(self, array: Array, source: Array) -> None:
        """Copy `source` into a dense array of the same shape and dtype."""


class Memory(NamedTuple):
    """A block of a device's memory."""

    device: Device
    address: int
    nbytes: int
    owner: Any  # the device's own object, which frees the block when it is dropped
    loan: Any = None  # for a cached block, the object that returns it to the cache when dropped


class Array(NamedTuple):
    """A strided view of a block of device memory."""

    memory: Memory
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType

    @staticmethod
    def dense(memory: Memory, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        return Array(memory, offset, shape, strides, dtype)

    @staticmethod
    def zeros(device: Device, shape: tuple[int, ...], dtype: DType) -> Array:
        return Array.dense(device.allocate(math.prod(shape) * dtype.itemsize), 0, shape, dtype)

    @staticmethod
    def unwritten(device: Device, shape: tuple[int, ...], dtype: DType) -> Array:
        return Array.dense(device.borrow(math.prod(shape) * dtype.itemsize), 0, shape, dtype)

    @staticmethod
    def holding(device: Device, values: HostArray) -> Array:
        array = Array.unwritten(device, values.shape, values.dtype)
        device.write(array, values)
        return array

    @property
    def device(self) -> Device:
        return self.memory.device

    @property
    def address(self) -> int:
        return self.memory.address + self.offset

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def clone(self) -> Array:
        """Return a dense copy in newly allocated memory."""
        array = Array.unwritten(self.device, self.shape, self.dtype)
        self.device.copy(array, self)
        return array

    def reshape(self, shape: tuple[int, ...]) -> Array:
        """Return a view in another shape. The array must be dense."""
        return Array.dense(self.memory, self.offset, shape, self.dtype)

    def narrow(self, axis: int, start: int, length: int) -> Array:
        offset = self.offset + start * self.strides[axis] * self.dtype.itemsize
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return Array(self.memory, offset, shape, self.strides, self.dtype)

    def split(self, axis: int, lengths: Sequence[int]) -> list[Array]:
        starts = accumulate(lengths, initial=0)
        return [self.narrow(axis, start, n) for start, n in zip(starts, lengths, strict=False)]

    def select(self, index: int) -> Array:
        """Return a view of one entry of the first axis."""
        offset = self.narrow(0, index, 1).offset
        return Array(self.memory, offset, self.shape[1:], self.strides[1:], self.dtype)

    def permute(self, axes: Sequence[int]) -> Array:
        shape = tuple([self.shape[axis] for axis in axes])
        strides = tuple([self.strides[axis] for axis in axes])
        return Array(self.memory, self.offset, shape, strides, self.dtype)

    def broadcast(self, shape: tuple[int, ...]) -> Array:
        if shape == self.shape:
            return self
        kept = [0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True)]
        strides = (0,) * (len(shape) - len(kept)) + tuple(kept)
        return Array(self.memory, self.offset, shape, strides, self.dtype)
