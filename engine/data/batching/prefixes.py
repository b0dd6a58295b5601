"""Prefix sharing: finding the tokens that sequences start with, to compute them only once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from engine.data.examples import Example, common_length
from engine.graph.dtypes import HostArray

PACK_COST = 32  # what one more pack costs, in tokens


class Branch(NamedTuple):
    """One sequence's path in the prefix tree."""

    number: int  # the index of the sequence
    shared: int  # the length of its prefix that earlier branches compute
    rows: HostArray  # where each of its tokens is computed


def branches(sequences: Sequence[HostArray]) -> list[Branch]:
    """Return the sequences' prefix tree, depth first: sorted, each shares most with the last."""
    result, previous, rows, used = [], sequences[0][:0], np.arange(0), 0
    for number in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        ids = sequences[number]
        shared = common_length(previous, ids)
        rows = np.append(rows[:shared], used + np.arange(len(ids) - shared))
        result.append(Branch(number, shared, rows))
        previous, used = ids, used + len(ids) - shared
    return result


def sort_by_prefix(examples: Sequence[Example]) -> tuple[list[Example], HostArray]:
    """Sort the examples, and return the length of each one's common prefix with its predecessor."""
    ordered = sorted(examples, key=lambda example: example.sequences[0].ids.tobytes())
    firsts = [example.sequences[0].ids for example in ordered]
    return ordered, np.array([0, *(common_length(a, b) for a, b in pairwise(firsts))])


def partition_shared(examples: Sequence[Example], tokens: int, keys: int) -> list[list[Example]]:
    """Split examples into groups of at most `keys` tokens, of which `tokens` are computed.

    An example that exceeds those goes alone. A cut recomputes the shared prefix at that place, so
    the cuts are placed to minimize the total cost.
    """
    ordered, shared = sort_by_prefix(examples)
    lengths, _, distinct, _ = np.array([example.sizes for example in ordered]).T
    computed, total = (np.append(0, np.cumsum(x)) for x in (distinct - shared, lengths))
    # For the first n examples: the least that their cuts cost, and where their last group starts.
    costs, starts = np.zeros(len(ordered) + 1), [0]
    for end in range(1, len(ordered) + 1):
        fits = computed[end] - computed[:end] + shared[:end] <= tokens
        fits &= total[end] - total[:end] <= keys
        fits[-1] = True
        options = np.where(fits, costs[:end] + shared[:end] + PACK_COST, np.inf)
        costs[end] = options.min()
        starts.append(int(options.argmin()))
    groups, end = [], len(ordered)
    while end:
        groups.append(ordered[starts[end] : end])
        end = starts[end]
    return groups
