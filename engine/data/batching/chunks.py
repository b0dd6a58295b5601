"""The table of chunks in which recurrent layers take a pack; see `engine.ops.recurrence`."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from engine.graph.dtypes import HostArray
from engine.ops.recurrence import CHUNK_SIZE, NO_STATE, Chunk


def max_chunks(tokens: int, sequences: int, shares_prefixes: bool = False) -> int:
    """Return the table's height. A sequence may end in a short chunk, and its fork make another."""
    return tokens // CHUNK_SIZE + sequences * (1 + shares_prefixes)


def _cut(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((x, min(CHUNK_SIZE, stop - x)) for x in range(start, stop, CHUNK_SIZE))


def tree_chunks(lengths: Sequence[int], parents: Sequence[int | None]) -> list[Chunk]:
    """Return the chunks of segments that lie end to end, in depth-first order.

    A segment continues from the token in the row that `parents` has for it, if any. A chunk ends
    at each such token, and its state is kept in the row of its own number.
    """
    forks = {parent + 1 for parent in parents if parent is not None}
    chunks, ending_at, root = list[Chunk](), dict[int, int](), 0
    bounds = pairwise(accumulate(lengths, initial=0))
    for (start, stop), parent in zip(bounds, parents, strict=True):
        source = NO_STATE if parent is None else ending_at[parent + 1]
        root = len(chunks) if parent is None else root
        for piece in pairwise([start, *sorted(x for x in forks if start < x < stop), stop]):
            for first, tokens in _cut(*piece):
                end, number = first + tokens, len(chunks)
                target = number if end < stop or end in forks else NO_STATE
                chunks.append(Chunk(first, tokens, source, target))
                source = ending_at[end] = number
        chunks[root] = chunks[root]._replace(tree_size=len(chunks) - root)
    return chunks


def cached_chunks(
    lengths: Sequence[int], positions: Sequence[int], slots: Sequence[int]
) -> list[Chunk]:
    """Return the chunks of segments that each continue from, and update, the state in a slot."""
    chunks = []
    bounds = pairwise(accumulate(lengths, initial=0))
    for (start, stop), position, slot in zip(bounds, positions, slots, strict=True):
        first, *others = (Chunk(*rows, slot, slot) for rows in _cut(start, stop))
        source = slot if position else NO_STATE
        chunks += [first._replace(source=source, tree_size=1 + len(others)), *others]
    return chunks


def chunk_table(chunks: Sequence[Chunk], tokens: int, height: int) -> HostArray:
    """Return the table, with chunks for the padding up to `tokens`, which touch no state."""
    padding = [Chunk(*rows, tree_size=1) for rows in _cut(sum(x.tokens for x in chunks), tokens)]
    unused = [Chunk(0, 0)] * (height - len(chunks) - len(padding))
    return np.array([*chunks, *padding, *unused], np.int32)
