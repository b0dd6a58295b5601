"""Packing of a batch's examples into micro-batches, called packs, of sequences end to end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from engine.backends.protocol import Backend
from engine.data.batching import layout
from engine.data.batching.bounds import BatchBounds
from engine.data.batching.chunks import max_chunks, tree_chunks
from engine.data.batching.layout import PER_TOKEN, TOKEN_SPECS, Limits, Segment, lay_out, padded
from engine.data.batching.prefixes import branches, partition_shared
from engine.data.examples import Example
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec

ROW_SPEC = Spec(("rows",), dtypes.int32)
KEY_SPEC = Spec(("keys",), dtypes.int32)  # for each sequence in turn, the rows that it attends to
INFERENCE_GROUP = 31  # examples packed at a time; with the padding's sequence, a power of two
REUSE_MARGIN = 1.5  # headroom for batches that share more than the sampled ones
_Layout = tuple[list[HostArray], HostArray]


class Pack(NamedTuple):
    """One micro-batch: examples laid end to end, as arrays that are ready for the model."""

    examples: Sequence[Example]
    tokens: Sequence[HostArray]  # as TOKEN_SPECS describes; with shared prefixes, then KEY_SPEC
    rows: HostArray  # the indices of the examples' scored tokens, in order and padded
    labels: HostArray  # the token that follows each of those
    scored: int  # the number of `rows` that are not padding
    computed: int  # the number of tokens that are not padding
    token_types: HostArray
    token_rows: HostArray  # where each token of the examples is computed

    @property
    def inputs(self) -> list[HostArray]:
        return [self.rows, self.labels, self.token_types, *self.tokens]

    @property
    def num_seqs(self) -> int:
        """The number of rows in `seq_offsets`: the sequences, and those of the padding."""
        return len(self.tokens[2])

    def by_example(self, values: HostArray) -> list[HostArray]:
        """Split an array with a value for each scored token into one array for each example."""
        return np.split(values, np.cumsum([len(x.scored) for x in self.examples]))[:-1]


def pack_specs(limits: Limits) -> list[Spec]:
    """Return the shapes and dtypes of `Pack.inputs`."""
    return [ROW_SPEC, ROW_SPEC, PER_TOKEN, *TOKEN_SPECS, *[KEY_SPEC] * ("keys" in limits.sizes)]


def inference_groups(
    examples: Sequence[Example], size: int = INFERENCE_GROUP
) -> Iterator[list[Example]]:
    """Split examples into consecutive batches, for inference in their original order."""
    for start in range(0, len(examples), size):
        yield list(examples[start : start + size])


def divide(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """Split examples into few, even groups of at most `tokens`. A longer example goes alone."""
    alone = [[example] for example in examples if len(example) > tokens]
    rest = sorted((x for x in examples if len(x) <= tokens), key=len, reverse=True)
    count = -(-sum(map(len, rest)) // tokens)
    while True:
        groups: list[list[Example]] = [[] for _ in range(count)]
        loads = [0] * count
        for example in rest:
            lightest = loads.index(min(loads))
            groups[lightest].append(example)
            loads[lightest] += len(example)
        if all(load <= tokens for load in loads):
            return alone + groups
        count += 1


def _unshared(sequences: Sequence[HostArray], backend: Backend) -> _Layout:
    """Return the model's inputs without prefix sharing, and the row that computes each token."""
    *starts, end = np.cumsum([0, *map(len, sequences)]).tolist()
    segments = [Segment(ids, 0, start) for ids, start in zip(sequences, starts, strict=True)]
    padding = layout.padding_lengths(backend, segments)
    chunks = tree_chunks([len(ids) for ids in sequences], [None] * len(sequences))
    return [*lay_out(segments, chunks, padding, end).tokens], np.arange(end)


def _shared(sequences: Sequence[HostArray], backend: Backend) -> _Layout:
    """Return the model's inputs and each token's row, computing each shared prefix only once."""
    tree, segments, parents, seen, keys = branches(sequences), [], [], [], 0
    for number, shared, rows in tree:
        if len(own := sequences[number][shared:]):
            segments.append(Segment(own, shared, keys))
            parents.append(int(rows[shared - 1]) if shared else None)
            seen.append(rows)
            keys += len(rows)
    # Spare keys need a query.
    padding = layout.padding_lengths(backend, segments, len(sequences), min_padding=1)
    real, spare = sum(len(x.ids) for x in segments), sum(padding)
    spare_keys = backend.bucket(keys + spare) - keys
    chunks = tree_chunks([len(x.ids) for x in segments], parents)
    laid_out = lay_out(segments, chunks, padding, keys, spare_keys - spare, shares_prefixes=True)
    key_rows = np.concatenate([*seen, real + np.arange(spare_keys) % spare])
    in_order = sorted(tree, key=lambda branch: branch.number)
    return [*laid_out.tokens, key_rows], np.concatenate([branch.rows for branch in in_order])


@dataclass(frozen=True)
class Packer:
    """A callable that packs any batch of a data set's examples, within limits known in advance."""

    backend: Backend
    micro_tokens: int
    limits: Limits
    max_keys: int | None = None  # a pack's tokens before prefixes are shared; None if they are not

    @classmethod
    def for_bounds(cls, bounds: BatchBounds, micro_tokens: int, backend: Backend) -> Self:
        tokens = max(bounds.indivisible, min(micro_tokens, bounds.tokens))
        if bounds.sharing is None:
            sequences = min(bounds.sequences, tokens)
            limits = layout.limits_for(backend, tokens, sequences, bounds.max_seqlen)
            return cls(backend, micro_tokens, limits)
        limits = layout.limits_for(backend, tokens + 1, bounds.sequences, bounds.max_seqlen)
        keys = min(bounds.tokens, math.ceil(REUSE_MARGIN * bounds.sharing.reuse * tokens))
        keys = max(keys, bounds.length)
        bucket = backend.bucket(keys + limits.padding + 1)
        longest = max(bounds.max_seqlen, limits.padding + 1 + layout.max_padding(backend, bucket))
        chunks = max_chunks(limits.sizes["tokens"], limits.sizes["seqs"], shares_prefixes=True)
        sizes = {**limits.sizes, "keys": bucket, "rows": bucket, "chunks": chunks}
        return cls(backend, micro_tokens, Limits(sizes, longest, limits.padding), keys)

    @classmethod
    def for_inference(cls, examples: Sequence[Example], backend: Backend) -> Self:
        """Return a packer for inference on these examples, without prefix sharing."""
        bounds = BatchBounds.of(examples, INFERENCE_GROUP)
        return cls.for_bounds(bounds, backend.micro_tokens, backend)

    def read(self, examples: Sequence[Example]) -> Iterator[Pack]:
        return (pack for group in inference_groups(examples) for pack in self(group))

    def __call__(self, examples: Sequence[Example]) -> Iterator[Pack]:
        return map(self._pack, self.groups(examples))

    def groups(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Return the examples of each of a batch's packs."""
        if self.max_keys is None or not examples:
            return divide(examples, self.micro_tokens)
        return partition_shared(examples, self.micro_tokens, self.max_keys)

    def _pack(self, examples: Sequence[Example]) -> Pack:
        sequences = [x.ids for example in examples for x in example.sequences]
        tokens, rows = (_unshared if self.max_keys is None else _shared)(sequences, self.backend)
        starts = np.cumsum([0, *map(len, examples)])
        scored = np.concatenate([x.scored + i for x, i in zip(examples, starts, strict=False)])
        next_ids = np.concatenate([*sequences, [0]])[scored + 1]
        size, computed = self.backend.bucket(len(scored)), int(rows.max()) + 1
        chosen, labels = padded(rows[scored], size), padded(next_ids, size)
        types = np.zeros(len(tokens[0]), np.int32)
        if any(x.type_start for x in examples):
            types[rows] = np.concatenate([x.token_types for x in examples])
        return Pack(examples, tokens, chosen, labels, len(scored), computed, types, rows)
