"""Dividing a step's examples among ranks, so that all take about as long."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.data.examples import Example
from engine.data.prefixes import overlaps
from engine.graph.dtypes import HostArray


class Prices(NamedTuple):
    """In units of one token's way through the linear layers."""

    pair: float  # of a query and a key that it sees
    scored: float  # a token's way through the head
    shares_prefixes: bool

    def of(self, example: Example) -> float:
        length, longest, distinct = example.sizes
        tokens = distinct if self.shares_prefixes else length
        return tokens * (1 + self.pair * longest / 2) + self.scored * example.trained_count


def shares(examples: Sequence[Example], ranks: int, prices: Prices) -> list[list[Example]]:
    """Runs of neighbours keep prefixes together, but a free choice is more even. Both are tried."""
    if ranks == 1 or not examples:
        return [list(examples) for _ in range(ranks)]
    ordered, shared = overlaps(examples)
    shared *= prices.shares_prefixes
    costs = np.array(list(map(prices.of, ordered)))

    def cost(members: HostArray) -> float:
        """Two examples share the least that any neighbours between them do."""
        if len(members) < 2:
            return float(costs[members].sum())
        spared = np.minimum.reduceat(shared[: members[-1] + 1], members[:-1] + 1)
        return float(costs[members].sum() - spared.sum())

    common = min(shared[1:], default=0)
    options = [_evenly(costs - common, ranks), _in_runs(costs - np.maximum(shared, common), ranks)]
    groups = ([np.flatnonzero(owners == rank) for rank in range(ranks)] for owners in options)
    best = min(groups, key=lambda option: max(map(cost, option)))
    return [[ordered[i] for i in members] for members in best]


def _in_runs(costs: HostArray, ranks: int) -> HostArray:
    """Each example's rank."""
    middles = np.cumsum(costs) - costs / 2
    return np.asarray(middles * ranks / (costs.sum() + 1), int)


def _evenly(costs: HostArray, ranks: int) -> HostArray:
    """The dearest first, each to the idlest rank. Then the busiest swaps, while that helps it."""
    owners, idlest = np.zeros(len(costs), int), [(0.0, rank) for rank in range(ranks)]
    for example in np.argsort(-costs, kind="stable"):
        load, owners[example] = idlest[0]
        heapq.heapreplace(idlest, (load + costs[example], idlest[0][1]))
    for _ in range(ranks):
        loads = np.bincount(owners, costs, ranks)
        own = np.flatnonzero(owners == loads.argmax())
        moved = costs[own, None] - costs  # by a swap of one of its own for any other
        relief = np.minimum(moved, loads.max() - loads[owners] - moved)
        if relief.max(initial=0) < 1:
            break
        mine, other = np.unravel_index(relief.argmax(), relief.shape)
        owners[[own[mine], other]] = owners[[other, own[mine]]]
    return owners
