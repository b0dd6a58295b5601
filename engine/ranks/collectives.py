"""Summing and spreading arrays that lie on the ranks' devices."""

from collections.abc import Iterator
from itertools import chain
from typing import Protocol

import numpy as np

from engine.graph.array import Array, Device
from engine.ranks.team import Network, Team

SLICE = 1 << 21  # values at once, which bounds our copies of them and MPI's
CHECKED = 1 << 10  # values for each rank, in the self-check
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


def first_wrong(collectives: Collectives, device: Device, team: Team) -> str | None:
    """Tries each collective on known values. Returns the name of one that fails on any rank."""
    assert team.network is not None
    pattern = np.arange(team.size * CHECKED, dtype=np.float32).reshape(team.size, -1) % 251
    factors = np.arange(1, team.size + 1, dtype=np.float32)[:, None]  # of each rank's values
    own, everything = slice(team.rank, team.rank + 1), slice(None)
    cases = {
        "all_reduce": (pattern * factors.sum(), everything),
        "reduce_scatter": (pattern * factors.sum(), own),
        "all_gather": (pattern * factors, everything),
    }
    wrong = []
    for name, (expected, part) in cases.items():
        rows = Array.holding(device, pattern * factors[team.rank])
        with team.network.moving(pattern.nbytes):
            getattr(collectives, name)(rows)
            wrong += [] if np.allclose(device.read(rows)[part], expected[part]) else [name]
    return next(chain(*team.gather(wrong)), None)


def _slices(rows: Array) -> Iterator[list[Array]]:
    """Some columns at a time, of each row."""
    height, width = rows.shape
    for start in range(0, width, step := SLICE // height):
        columns = rows.narrow(1, start, min(step, width - start))
        yield [columns.select(row) for row in range(height)]
