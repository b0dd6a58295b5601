"""The base of ops that carry a state from token to token, over packed sequences in chunks.

A table of chunks, which is data, says where each state comes from and where it goes. So one op
serves sequences that start from zero, a tree of shared prefixes, and decoding from cached states.
A state exists in memory only at a chunk's end, as a row of `states`, in float32 or wider.
"""

from typing import NamedTuple

from engine.graph import dtypes
from engine.graph.shapes import require
from engine.graph.tensor import Op, Tensor
from engine.ops.views import zeros

CHUNK_SIZE = 64  # the most tokens in a chunk
NO_STATE = -1


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence: a row of the table. The chunks cover every token once.

    A tree is a run of chunks that use no state of any other. Each chunk follows its parent.
    """

    first: int
    tokens: int
    source: int = NO_STATE  # the row of `states` that it starts from; without one, from zero
    target: int = NO_STATE  # the row that its last state is written to, if any
    tree_size: int = 0  # in chunks, if this is the first of a tree


class Recurrence(Op):
    """An op whose first two inputs are `states`, which it overwrites, and the table of chunks.

    A backward op takes the chunks in reverse. Its `states` are gradients, which start at zero: a
    chunk reads its target's and adds to its source's. That needs a target of its own for each.
    """

    in_place = True


def require_states(states: Tensor, chunks: Tensor, size: int, x: Tensor) -> None:
    require((chunks.shape[1:], chunks.dtype) == ((len(Chunk._fields),), dtypes.int32), "no chunks")
    require((states.shape[1:], states.dtype) == ((size,), dtypes.widened(x.dtype)), "wrong states")


def empty_states(chunks: Tensor, size: int, x: Tensor) -> Tensor:
    """Return a state of zeros for each chunk, in the dtype that `x` is computed in."""
    return zeros((chunks.shape[0], size), dtypes.widened(x.dtype))
