"""Memory for short-lived tensors. Fresh pages cost a CPU faults, and a GPU a synchronisation."""

from collections import defaultdict

from engine.graph.array import Device, Memory

MOST_SPARE = 64 << 20  # bytes


class Lender:
    def __init__(self, device: Device):
        self._device = device
        self._spare: dict[int, list[Memory]] = defaultdict(list)
        self._spare_bytes = 0

    def __call__(self, nbytes: int) -> Memory:
        try:
            block = self._spare[nbytes].pop()
            self._spare_bytes -= nbytes
        except IndexError:
            block = self._device.allocate(nbytes)
        return Memory(block.device, block.address, nbytes, block.owner, _Loan(self, block))

    def take_back(self, block: Memory) -> None:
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
