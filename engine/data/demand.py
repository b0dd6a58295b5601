"""What groups of examples ask of the packs that they are computed in, known beforehand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.data.examples import Example, sizes_of
from engine.data.prefixes import overlaps
from engine.seeds import Purpose, stream

GROUPS_SAMPLED = 16
LEAST_SAVING = 0.05  # of the tokens; gathering the shared keys costs about half as much


class Sharing(NamedTuple):
    """As some groups have it."""

    saving: float  # the share of all tokens that need not be computed
    reuse: float  # the most tokens that one group has, for each that it computes
    prefix: int  # that neighbours typically have in common

    @staticmethod
    def among(groups: Sequence[Sequence[Example]]) -> Sharing | None:
        """None if it would not pay."""
        shared = [overlaps(group)[1] for group in groups]
        sizes = list(map(sizes_of, groups))
        whole = np.array([x["length"].sum() for x in sizes])
        computed = np.array([x["distinct"].sum() for x in sizes]) - list(map(sum, shared))
        if (saving := float(1 - computed.sum() / whole.sum())) < LEAST_SAVING:
            return None
        between = np.concatenate([x[1:] for x in shared])
        prefix = int(np.median(between)) if len(between) else 0
        return Sharing(saving, float(np.max(whole / computed)), prefix)


class Demand(NamedTuple):
    """The most that there can be."""

    tokens: int  # in a group
    sequences: int  # in a group
    length: int  # this and the next two are an example's; see `examples.SIZES`
    longest: int
    distinct: int
    sharing: Sharing | None = None

    @staticmethod
    def of(examples: Sequence[Example], group: int) -> Demand:
        sizes = sizes_of(examples)
        fullest = np.sort(sizes["length"])[-group:]
        most = (int(sizes[name].max()) for name in ("length", "longest", "distinct"))
        length, longest, distinct = most
        sequences = len(fullest) * (1 if longest == length else 2)
        return Demand(int(fullest.sum()), sequences, length, longest, distinct)

    @property
    def indivisible(self) -> int:
        """The tokens that a pack must be able to compute."""
        return self.distinct if self.sharing else self.length

    @property
    def prefix(self) -> int:
        return self.sharing.prefix if self.sharing else 0


def sample_groups(examples: Sequence[Example], size: int, shuffled: bool) -> list[list[Example]]:
    """Like those that a run will meet, from all over the data, and the same whatever its seed."""
    order = (
        stream(0, Purpose.ORDER).permutation(len(examples)) if shuffled else range(len(examples))
    )
    starts = range(0, len(examples), size)
    return [
        [examples[i] for i in order[start : start + size]]
        for start in starts[:: -(-len(starts) // GROUPS_SAMPLED)]
    ]
