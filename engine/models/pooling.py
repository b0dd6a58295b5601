"""Pooling: one vector for each sequence, from the hidden states of its tokens."""

from engine.formats.sentence_transformers import Pooling
from engine.graph import dtypes
from engine.graph.tensor import Tensor
from engine.models.inputs import ModelInputs
from engine.ops.constants import arange
from engine.ops.elementwise import sqrt, where, wide
from engine.ops.indexing import Scatter, take_rows
from engine.ops.views import zeros_like


def pool(hidden: Tensor, inputs: ModelInputs, last: Tensor, mode: Pooling) -> Tensor:
    """Return a row for each sequence, given the index of its `last` token.

    Only "lasttoken" is right for sequences that share a prefix, whose tokens are not consecutive.
    """
    if mode == "lasttoken":
        return take_rows(hidden, last)
    if mode == "max":
        return take_rows(_running_max(hidden, inputs), last)
    positions = inputs.positions.to(dtypes.float32)[:, None]
    lengths = take_rows(positions, last) + 1
    first = last + 1 - lengths.to(dtypes.int32).reshape(*last.shape)
    if mode == "cls":
        return take_rows(hidden, first)
    terms = wide(hidden) * (positions + 1 if mode == "weightedmean" else 1)
    owners = arange(hidden.shape[0]) - inputs.positions  # the first token of each one's sequence
    (sums,) = Scatter(add=True)(zeros_like(terms), owners, terms)
    divisors = {"mean": lengths, "weightedmean": lengths * (lengths + 1) / 2}
    return take_rows(sums, first) / divisors.get(mode, sqrt(lengths))


def _running_max(hidden: Tensor, inputs: ModelInputs) -> Tensor:
    """Return each token's maximum over its sequence so far, by doubling the range each time."""
    tokens = arange(hidden.shape[0])
    for power in range(inputs.max_seqlen.bit_length()):
        distance = 1 << power
        earlier = take_rows(hidden, where(inputs.positions < distance, tokens, tokens - distance))
        hidden = where(hidden < earlier, earlier, hidden)
    return hidden
