"""Summing and spreading arrays that lie on the ranks' devices."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from engine.graph.array import Array
from engine.ranks.team import Network

SLICE = 1 << 21  # values at once, which bounds our copies of them and MPI's
THROUGH_HOST_BYTES = 64 << 20  # those copies, and MPI's libraries


class Collectives(Protocol):
    """In place, on dense arrays. Those that are divided have a row for each rank."""

    def all_reduce(self, values: Array) -> None: ...

    def reduce_scatter(self, rows: Array) -> None:
        """This rank's row becomes the sum of its likes. The others may become anything."""

    def all_gather(self, rows: Array) -> None: ...


class ThroughHost:
    def __init__(self, network: Network, rank: int):
        self._network, self._rank = network, rank

    def all_reduce(self, values: Array) -> None:
        for (part,) in _slices(values.reshape((1, values.size))):
            self._network.all_reduce(total := part.device.read(part))
            part.device.write(part, total)

    def reduce_scatter(self, rows: Array) -> None:
        for parts in _slices(rows):
            total = self._network.reduce_scatter(np.stack([*map(rows.device.read, parts)]))
            rows.device.write(parts[self._rank], total)

    def all_gather(self, rows: Array) -> None:
        for parts in _slices(rows):
            everyones = self._network.all_gather(rows.device.read(parts[self._rank]))
            for part, values in zip(parts, everyones, strict=True):
                rows.device.write(part, values)


def _slices(rows: Array) -> Iterator[list[Array]]:
    """Some columns at a time, of each row."""
    height, width = rows.shape
    for start in range(0, width, step := SLICE // height):
        columns = rows.narrow(1, start, min(step, width - start))
        yield [columns.select(row) for row in range(height)]
