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
    spans = _span_count(sequences)
    fillers = 0 if backend.allows_empty_spans else spans - 1  # tokens, one for each spare span
    padding = most_padding(backend, tokens + fillers) + fillers
    most = backend.bucket(tokens + fillers)
    return Limits({"tokens": most, "rows": most, "spans": spans}, max(longest, padding), padding)


def padding_lengths(
    backend: Backend, runs: Sequence[Run], sequences: int = 0, least: int = 0
) -> list[int]:
    """The tokens of each spare span. Together they fill a bucket, so that no row goes unwritten.

    There are spans for `sequences`, if those are more than the runs, and at `least` so many tokens.
    """
    tokens = sum(len(run.ids) for run in runs)
    spare = _span_count(max(sequences, len(runs))) - len(runs)
    shortest = 0 if backend.allows_empty_spans else 1
    if shortest and not least and spare == len(runs) and backend.bucket(tokens) == tokens:
        return []  # the runs are a power of two, and padding would cost a further bucket
    padding = backend.bucket(tokens + max(least, shortest * spare)) - tokens
    return [padding - shortest * (spare - 1), *[shortest] * (spare - 1)]


def lay_out(
    runs: Sequence[Run], padding: Sequence[int], first_key: int, extra_keys: int = 0
) -> TokenLayout:
    """Lay runs end to end, and then a span of padding for each of the `padding_lengths`.

    The padding's keys start at the row `first_key`, and its first span has `extra_keys` more.
    """
    real, runs = sum(len(run.ids) for run in runs), list(runs)
    for length in padding:
        runs.append(Run(np.zeros(length, np.int32), extra_keys, first_key))
        first_key, extra_keys = first_key + extra_keys + length, 0
    first_query, spans = 0, []
    for run in runs:
        spans.append((first_query, len(run.ids), run.first_key, run.position + len(run.ids)))
        first_query += len(run.ids)
    within = [run.position + np.arange(len(run.ids)) for run in runs]
    key_rows = np.concatenate([run.first_key + x for run, x in zip(runs, within, strict=True)])
    ids, positions = np.concatenate([run.ids for run in runs]), np.concatenate(within)
    positions[real:] = 0  # which any table of positions has
    return TokenLayout((ids, positions, np.array(spans)), key_rows)
