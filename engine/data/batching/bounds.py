"""Upper bounds on the sizes of batches, worked out from the data before training."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from engine.data.batching.prefixes import sort_by_prefix
from engine.data.examples import Example, sizes_of
from engine.seeds import Purpose, make_rng

SAMPLED_BATCHES = 16
MIN_SAVING = 0.05  # of the tokens; gathering the shared keys costs about half as much


class Sharing(NamedTuple):
    """An estimate of how much a batch saves by computing shared prefixes only once."""

    saving: float  # the fraction of all tokens that need not be computed
    reuse: float  # the largest ratio, in any batch, of its tokens to those that it computes
    prefix: int  # the median length of the prefix that sorted neighbors share

    @classmethod
    def among(cls, batches: Sequence[Sequence[Example]]) -> Self | None:
        """Measure prefix sharing on sample batches. Return None if it would save too little."""
        shared = [sort_by_prefix(batch)[1] for batch in batches]
        sizes = list(map(sizes_of, batches))
        total = np.array([x["length"].sum() for x in sizes])
        computed = np.array([x["distinct"].sum() for x in sizes]) - list(map(sum, shared))
        if (saving := float(1 - computed.sum() / total.sum())) < MIN_SAVING:
            return None
        between = np.concatenate([x[1:] for x in shared])
        prefix = int(np.median(between)) if len(between) else 0
        return cls(saving, float(np.max(total / computed)), prefix)


class BatchBounds(NamedTuple):
    """Upper bounds on a batch's sizes, for which memory is planned."""

    tokens: int  # in a batch
    sequences: int  # in a batch
    length: int  # this and the next two are an example's; see `examples.SIZES`
    max_seqlen: int
    distinct: int
    sharing: Sharing | None = None

    @classmethod
    def of(cls, examples: Sequence[Example], batch_size: int) -> Self:
        sizes = sizes_of(examples)
        largest = np.sort(sizes["length"])[-batch_size:]
        maxima = (int(sizes[name].max()) for name in ("length", "longest", "distinct"))
        length, longest, distinct = maxima
        sequences = len(largest) * int(sizes["sequences"].max())
        return cls(int(largest.sum()), sequences, length, longest, distinct)

    @property
    def indivisible(self) -> int:
        """The tokens that a pack must have room for, since an example is never split."""
        return self.distinct if self.sharing else self.length

    @property
    def prefix(self) -> int:
        return self.sharing.prefix if self.sharing else 0


def sample_groups(examples: Sequence[Example], size: int, shuffled: bool) -> list[list[Example]]:
    """Return typical batches from all over the data, the same ones whatever the run's seed."""
    count = len(examples)
    order = make_rng(0, Purpose.ORDER).permutation(count) if shuffled else range(count)
    starts = range(0, count, size)[:: -(-count // (size * SAMPLED_BATCHES))]
    return [[examples[i] for i in order[start : start + size]] for start in starts]
