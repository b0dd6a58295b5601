"""Memory for short-lived tensors. Fresh pages cost a CPU faults, and a GPU a synchronisation."""

import gc
from collections import defaultdict

from engine.graph.array import Device, Memory

MOST_SPARE = 64 << 20  # bytes
LEAST_GROWTH = 128 << 20  # bytes on loan, between collections


class Lender:
    def __init__(self, device: Device):
        self._device = device
        self._spare: dict[int, list[Memory]] = defaultdict(list)
        # Or the collector would finalise a block along with the loan that then returns it.
        self._on_loan: dict[int, Memory] = {}
        self._spare_bytes, self._lent, self._collect_at = 0, 0, LEAST_GROWTH

    def __call__(self, nbytes: int) -> Memory:
        if self._lent > self._collect_at:
            # A node and its outputs form a cycle, and the collector cannot see their size.
            gc.collect()
            self._collect_at = self._lent + max(self._lent, LEAST_GROWTH)
        try:
            block = self._spare[nbytes].pop()
            self._spare_bytes -= nbytes
        except IndexError:
            block = self._device.allocate(nbytes)
        self._lent += nbytes
        self._on_loan[id(block)] = block
        return Memory(block.device, block.address, nbytes, block.owner, _Loan(self, block))

    def take_back(self, block: Memory) -> None:
        self._lent -= self._on_loan.pop(id(block)).nbytes
        if block.nbytes > MOST_SPARE:
            return
        if self._spare_bytes + block.nbytes > MOST_SPARE:
            self._spare, self._spare_bytes = defaultdict(list), 0
        self._spare[block.nbytes].append(block)
        self._spare_bytes += block.nbytes


class _Loan:
    def __init__(self, lender: Lender, block: Memory):
        self._lender, self._block = lender, block

    def __del__(self) -> None:
        self._lender.take_back(self._block)
