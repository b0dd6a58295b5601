"""Where a value lies on a device: a strided window on a block of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from engine.graph.dtypes import DType, HostArray


class Device(Protocol):
    """The part of a back end that holds data."""

    name: str

    def allocate(self, nbytes: int) -> Memory:
        """A block of zeros."""

    def borrow(self, nbytes: int) -> Memory:
        """A block that may hold anything, and that is used again once it is dropped."""

    def write(self, array: Array, values: HostArray) -> None:
        """Fill a dense array from the host, converting to its dtype."""

    def read(self, array: Array) -> HostArray:
        """Copy a dense array to the host."""

    def copy(self, array: Array, source: Array) -> None:
        """Fill a dense array from another like it."""


class Memory(NamedTuple):
    device: Device
    address: int
    nbytes: int
    owner: Any  # the device's own object, which frees the block when it is dropped
    loan: Any = None  # for a borrowed block, what returns it then


class Array(NamedTuple):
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

    def copied(self) -> Array:
        """A dense array, in memory of its own."""
        array = Array.unwritten(self.device, self.shape, self.dtype)
        self.device.copy(array, self)
        return array

    def reshape(self, shape: tuple[int, ...]) -> Array:
        """The same elements in another shape. Only a dense array allows it."""
        return Array.dense(self.memory, self.offset, shape, self.dtype)

    def narrow(self, axis: int, start: int, length: int) -> Array:
        offset = self.offset + start * self.strides[axis] * self.dtype.itemsize
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return Array(self.memory, offset, shape, self.strides, self.dtype)

    def split(self, axis: int, lengths: Sequence[int]) -> list[Array]:
        parts, start = [], 0
        for length in lengths:
            parts.append(self.narrow(axis, start, length))
            start += length
        return parts

    def select(self, index: int) -> Array:
        """One entry of the first axis."""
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
