"""Load balancing: dividing a step's examples among ranks so that all take about as long."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.data.batching.prefixes import sort_by_prefix
from engine.data.examples import Example
from engine.graph.dtypes import HostArray


class CostModel(NamedTuple):
    """An estimate of compute time, in units of one token's pass through the linear layers."""

    pair: float  # for each pair of a query and a key that it attends to
    scored: float  # for each token that passes through the head
    shares_prefixes: bool

    def of(self, example: Example) -> float:
        length, longest, distinct, _ = example.sizes
        tokens = distinct if self.shares_prefixes else length
        return tokens * (1 + self.pair * longest / 2) + self.scored * example.trained_count


def balance_ranks(examples: Sequence[Example], ranks: int, model: CostModel) -> list[list[Example]]:
    """Return each rank's examples, by the better of a contiguous and a greedy assignment.

    Contiguous ranges of sorted examples keep shared prefixes together, but greedy is more even.
    """
    if ranks == 1 or not examples:
        return [list(examples) for _ in range(ranks)]
    ordered, shared = sort_by_prefix(examples)
    shared *= model.shares_prefixes
    costs = np.array(list(map(model.of, ordered)))

    def cost(members: HostArray) -> float:
        """Return a rank's cost. Two examples share the shortest prefix of the neighbors between."""
        if len(members) < 2:
            return float(costs[members].sum())
        saved = np.minimum.reduceat(shared[: members[-1] + 1], members[:-1] + 1)
        return float(costs[members].sum() - saved.sum())

    common = min(shared[1:], default=0)
    greedy = _greedy(costs - common, ranks)
    options = [greedy, _contiguous(costs - np.maximum(shared, common), ranks)]
    groups = ([np.flatnonzero(owners == rank) for rank in range(ranks)] for owners in options)
    best = min(groups, key=lambda option: max(map(cost, option)))
    return [[ordered[i] for i in members] for members in best]


def _contiguous(costs: HostArray, ranks: int) -> HostArray:
    """Return each example's rank, cutting the list into contiguous ranges of equal cost."""
    middles = np.cumsum(costs) - costs / 2
    return np.asarray(middles * ranks / (costs.sum() + 1), int)


def _greedy(costs: HostArray, ranks: int) -> HostArray:
    """Return each example's rank: costliest first to the idlest rank, then swaps that help."""
    owners, idlest = np.zeros(len(costs), int), [(0.0, rank) for rank in range(ranks)]
    for example in np.argsort(-costs, kind="stable"):
        load, owners[example] = idlest[0]
        heapq.heapreplace(idlest, (load + costs[example], idlest[0][1]))
    for _ in range(ranks):
        loads = np.bincount(owners, costs, ranks)
        own = np.flatnonzero(owners == loads.argmax())
        moved = costs[own, None] - costs  # by a swap of one of its own for any other
        gain = np.minimum(moved, loads.max() - loads[owners] - moved)
        if gain.max(initial=0) < 1:
            break
        mine, other = np.unravel_index(gain.argmax(), gain.shape)
        owners[[own[mine], other]] = owners[[other, own[mine]]]
    return owners
