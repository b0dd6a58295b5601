"""Computing once the tokens that several sequences begin with."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from engine.data.examples import Example, common_length
from engine.graph.dtypes import HostArray

PACK_COST = 32  # what one more pack costs, in tokens


class Branch(NamedTuple):
    number: int  # of its sequence
    shared: int  # its first tokens, which earlier branches compute
    rows: HostArray  # where each of its tokens is computed


def branches(sequences: Sequence[HostArray]) -> list[Branch]:
    """Their tree, depth first. In sorted order, no earlier sequence is more alike than the last."""
    result, previous, rows, used = [], sequences[0][:0], np.arange(0), 0
    for number in sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()):
        ids = sequences[number]
        shared = common_length(previous, ids)
        rows = np.append(rows[:shared], used + np.arange(len(ids) - shared))
        result.append(Branch(number, shared, rows))
        previous, used = ids, used + len(ids) - shared
    return result


def overlaps(examples: Sequence[Example]) -> tuple[list[Example], HostArray]:
    """Them in sorted order, and the tokens that each shares with the one before it."""
    ordered = sorted(examples, key=lambda example: example.sequences[0].ids.tobytes())
    leads = [example.sequences[0].ids for example in ordered]
    return ordered, np.array([0, *(common_length(a, b) for a, b in pairwise(leads))])


def divide_sharing(examples: Sequence[Example], tokens: int, keys: int) -> list[list[Example]]:
    """Groups that compute at most `tokens` and stand for at most `keys`, or else are one example.

    A cut computes the prefix at that place again, so the cuts go where that costs least in all.
    """
    ordered, shared = overlaps(examples)
    lengths, _, distinct = np.array([example.sizes for example in ordered]).T
    computed, whole = (np.append(0, np.cumsum(x)) for x in (distinct - shared, lengths))
    # For the first n examples: the least that their cuts cost, and where their last group starts.
    costs, starts = np.zeros(len(ordered) + 1), [0]
    for end in range(1, len(ordered) + 1):
        fits = computed[end] - computed[:end] + shared[:end] <= tokens
        fits &= whole[end] - whole[:end] <= keys
        fits[-1] = True
        options = np.where(fits, costs[:end] + shared[:end] + PACK_COST, np.inf)
        costs[end] = options.min()
        starts.append(int(options.argmin()))
    groups, end = [], len(ordered)
    while end:
        groups.append(ordered[starts[end] : end])
        end = starts[end]
    return groups
