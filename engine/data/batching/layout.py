"""The layout of sequences end to end, with offsets as inputs instead of padding and masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from engine.backends.protocol import Backend
from engine.data.batching.chunks import chunk_table, max_chunks
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Sizes, Spec
from engine.ops.recurrence import Chunk

# A model's inputs: token ids, their positions, attention's `seq_offsets`, and the table of chunks.
PER_TOKEN = Spec(("tokens",), dtypes.int32)
CHUNKS = Spec(("chunks", len(Chunk._fields)), dtypes.int32)
TOKEN_SPECS = (PER_TOKEN, PER_TOKEN, Spec(("seqs", 4), dtypes.int32), CHUNKS)


class Segment(NamedTuple):
    """A stretch of consecutive tokens of one sequence."""

    ids: Sequence[int] | HostArray
    position: int  # of its first token in the sequence
    first_key: int  # the row that holds the key of the sequence's position 0
    to_come: int = 0  # known tokens of the sequence that follow these


class TokenLayout(NamedTuple):
    """The model's inputs for segments that are laid end to end."""

    tokens: Sequence[HostArray]  # as TOKEN_SPECS describes
    key_rows: HostArray  # where each token's key belongs


class Limits(NamedTuple):
    """Upper bounds on the sizes of any pack."""

    sizes: Sizes
    max_seqlen: int  # keys in a sequence
    padding: int


def padded(values: ArrayLike, length: int, filler: float = 0) -> HostArray:
    real = np.asarray(values)
    padding = np.full((length - len(real), *real.shape[1:]), filler, real.dtype)
    return np.concatenate([real, padding])


def max_padding(backend: Backend, size: int) -> int:
    return max(backend.bucket(x) - x for x in range(1, size + 1))


def _seq_slots(sequences: int) -> int:
    """Return the next power of two above `sequences`, which leaves a sequence for the padding."""
    return 1 << sequences.bit_length()


def limits_for(backend: Backend, tokens: int, sequences: int, max_seqlen: int) -> Limits:
    seqs = _seq_slots(sequences)
    fillers = 0 if backend.allows_empty_seqs else seqs - 1  # tokens, one for each spare sequence
    padding = max_padding(backend, tokens + fillers) + fillers
    bucket = backend.bucket(tokens + fillers)
    sizes = {"tokens": bucket, "rows": bucket, "seqs": seqs, "chunks": max_chunks(bucket, seqs)}
    return Limits(sizes, max(max_seqlen, padding), padding)


def padding_lengths(
    backend: Backend, segments: Sequence[Segment], sequences: int = 0, min_padding: int = 0
) -> list[int]:
    """Return the length of each sequence of padding. They fill a bucket, so no row goes unwritten.

    `seq_offsets` is sized for `sequences`, if that is more than the segments. The padding has at
    least `min_padding` tokens.
    """
    tokens = sum(len(segment.ids) for segment in segments)
    spare = _seq_slots(max(sequences, len(segments))) - len(segments)
    shortest = 0 if backend.allows_empty_seqs else 1
    if shortest and not min_padding and spare == len(segments) and backend.bucket(tokens) == tokens:
        return []  # the segments are a power of two, and padding would cost a further bucket
    padding = backend.bucket(tokens + max(min_padding, shortest * spare)) - tokens
    return [padding - shortest * (spare - 1), *[shortest] * (spare - 1)]


def lay_out(
    segments: Sequence[Segment],
    chunks: Sequence[Chunk],
    padding: Sequence[int],
    first_key: int,
    extra_keys: int = 0,
    shares_prefixes: bool = False,
) -> TokenLayout:
    """Lay segments end to end, followed by a sequence of padding for each of the `padding_lengths`.

    The padding's keys start at the row `first_key`, and its first sequence has `extra_keys` more.
    """
    real, segments = sum(len(segment.ids) for segment in segments), list(segments)
    for length in padding:
        segments.append(Segment(np.zeros(length, np.int32), extra_keys, first_key))
        first_key, extra_keys = first_key + extra_keys + length, 0
    first_query, seqs = 0, []
    for x in segments:
        seqs.append((first_query, len(x.ids), x.first_key, x.position + len(x.ids)))
        first_query += len(x.ids)
    ranges = [x.position + np.arange(len(x.ids)) for x in segments]
    key_rows = np.concatenate([x.first_key + at for x, at in zip(segments, ranges, strict=True)])
    ids, positions = np.concatenate([x.ids for x in segments]), np.concatenate(ranges)
    positions[real:] = 0  # a position that every position table has
    table = chunk_table(chunks, len(ids), max_chunks(len(ids), len(seqs), shares_prefixes))
    return TokenLayout((ids, positions, np.array(seqs), table), key_rows)
