"""A caching allocator. Fresh pages cost page faults on a CPU, and a synchronization on a GPU."""

import gc
from collections import defaultdict

from engine.graph.array import Device, Memory

MAX_CACHED = 64 << 20  # bytes
MIN_GROWTH = 128 << 20  # in allocated bytes, between collections


class CachingAllocator:
    """An allocator for short-lived tensors that reuses freed blocks of the same size."""

    def __init__(self, device: Device):
        self._device = device
        self._cached: dict[int, list[Memory]] = defaultdict(list)
        # Without this reference, a block would be finalized along with the handle that frees it.
        self._in_use: dict[int, Memory] = {}
        self._cached_bytes, self._allocated, self._collect_at = 0, 0, MIN_GROWTH

    def __call__(self, nbytes: int) -> Memory:
        if self._allocated > self._collect_at:
            # A node and its outputs form a cycle, and the collector cannot see their size.
            gc.collect()
            self._collect_at = self._allocated + max(self._allocated, MIN_GROWTH)
        try:
            block = self._cached[nbytes].pop()
            self._cached_bytes -= nbytes
        except IndexError:
            block = self._device.allocate(nbytes)
        self._allocated += nbytes
        self._in_use[id(block)] = block
        return Memory(block.device, block.address, nbytes, block.owner, _Handle(self, block))

    def free(self, block: Memory) -> None:
        self._allocated -= self._in_use.pop(id(block)).nbytes
        if block.nbytes > MAX_CACHED:
            return
        if self._cached_bytes + block.nbytes > MAX_CACHED:
            self._cached, self._cached_bytes = defaultdict(list), 0
        self._cached[block.nbytes].append(block)
        self._cached_bytes += block.nbytes


class _Handle:
    """A handle that returns its block to the allocator when it is garbage-collected."""

    def __init__(self, allocator: CachingAllocator, block: Memory):
        self._allocator, self._block = allocator, block

    def __del__(self) -> None:
        self._allocator.free(self._block)
