"""Laying sequences end to end, with offsets as data instead of padding and masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from engine.backends.protocol import Backend
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Sizes, Spec

# A model's inputs: token ids, their positions, and attention's spans.
TOKEN_SPECS = (
    Spec(("tokens",), dtypes.int32),
    Spec(("tokens",), dtypes.int32),
    Spec(("spans", 4), dtypes.int32),
)


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    ids: Sequence[int] | HostArray
    position: int  # of the first
    first_key: int  # the row that holds the key of the sequence's position 0
    to_come: int = 0  # tokens of it that are known, and follow these


class TokenLayout(NamedTuple):
    tokens: tuple[HostArray, HostArray, HostArray]  # as TOKEN_SPECS describes
    key_rows: HostArray  # where each token's key belongs


class Limits(NamedTuple):
    """The largest that any pack will be."""

    sizes: Sizes
    longest: int  # keys in a span
    padding: int


def padded(values: ArrayLike, length: int, filler: float = 0) -> HostArray:
    real = np.asarray(values)
    return np.concatenate(
        [real, np.full((length - len(real), *real.shape[1:]), filler, real.dtype)]
    )


def most_padding(backend: Backend, size: int) -> int:
    return max(backend.bucket(x) - x for x in range(1, size + 1))


def _span_count(sequences: int) -> int:
    """The next power of two, which leaves a span for the padding."""
    return 1 << sequences.bit_length()


def limits_for(backend: Backend, tokens: int, sequences: int, longest: int) -> Limits:
    padding, most = most_padding(backend, tokens), backend.bucket(tokens)
    sizes = {"tokens": most, "rows": most, "spans": _span_count(sequences)}
    return Limits(sizes, max(longest, padding), padding)


def padding_run(tokens: int, first_key: int, keys: int | None = None) -> Run:
    """One more sequence that fills a bucket, so that no row goes unwritten."""
    return Run(np.zeros(tokens, np.int32), 0 if keys is None else keys - tokens, first_key)


def lay_out(runs: Sequence[Run], padding: Run) -> TokenLayout:
    runs, first_query, spans = [*runs, padding], 0, []
    for run in runs:
        spans.append((first_query, len(run.ids), run.first_key, run.position + len(run.ids)))
        first_query += len(run.ids)
    spans += [(first_query, 0, sum(spans[-1][2:]), 0)] * (_span_count(len(runs) - 1) - len(runs))
    positions = [run.position + np.arange(len(run.ids)) for run in runs]
    key_rows = [run.first_key + position for run, position in zip(runs, positions, strict=True)]
    positions[-1][:] = 0  # which any table of positions has
    ids = np.concatenate([run.ids for run in runs])
    return TokenLayout((ids, np.concatenate(positions), np.array(spans)), np.concatenate(key_rows))
