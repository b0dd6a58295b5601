"""Laying sequences end to end, with offsets as data instead of padding and masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from engine.backends.protocol import Backend
from engine.data.examples import Example, lengths_of
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Sizes, Spec

# A model's inputs: token ids, their positions, and attention's spans.
TOKEN_SPECS = (
    Spec(("tokens",), dtypes.int32),
    Spec(("tokens",), dtypes.int32),
    Spec(("spans", 4), dtypes.int32),
)
PACK_SPECS = (*TOKEN_SPECS, Spec(("rows",), dtypes.int32), Spec(("rows",), dtypes.int32))
READING_GROUP = 31  # examples packed at a time; with the padding's span, a power of two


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


class Pack(NamedTuple):
    """Examples that are computed together."""

    examples: Sequence[Example]
    tokens: tuple[HostArray, HostArray, HostArray]
    rows: HostArray  # of the tokens whose successor is trained, padded
    labels: HostArray  # those successors
    trained: int  # how many of the rows are real


def padded(values: ArrayLike, length: int) -> HostArray:
    real = np.asarray(values)
    return np.concatenate([real, np.zeros(length - len(real), real.dtype)])


def _span_count(sequences: int) -> int:
    """The next power of two, which leaves a span for the padding."""
    return 1 << sequences.bit_length()


def limits_for(backend: Backend, tokens: int, sequences: int, longest: int) -> Limits:
    padding = max(backend.bucket(size) - size for size in range(1, tokens + 1))
    most = backend.bucket(tokens)
    sizes = {"tokens": most, "rows": most, "spans": _span_count(sequences)}
    return Limits(sizes, max(longest, padding), padding)


def lay_out(runs: Sequence[Run], backend: Backend, spare_key: int) -> TokenLayout:
    """Pads to the back end's bucket with one more sequence, so that no row goes unwritten."""
    real = sum(len(run.ids) for run in runs)
    runs = [*runs, Run(np.zeros(backend.bucket(real) - real, np.int32), 0, spare_key)]
    first_query, spans = 0, []
    for run in runs:
        spans.append((first_query, len(run.ids), run.first_key, run.position + len(run.ids)))
        first_query += len(run.ids)
    spans += [(first_query, 0, spare_key + len(runs[-1].ids), 0)] * (
        _span_count(len(runs) - 1) - len(runs)
    )
    positions = [run.position + np.arange(len(run.ids)) for run in runs]
    key_rows = [run.first_key + position for run, position in zip(runs, positions, strict=True)]
    ids = np.concatenate([run.ids for run in runs])
    return TokenLayout((ids, np.concatenate(positions), np.array(spans)), np.concatenate(key_rows))


def divide(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """Few, even groups of at most `tokens`. An example longer than that has a group to itself."""
    alone = [[example] for example in examples if len(example) > tokens]
    rest = sorted(
        (example for example in examples if len(example) <= tokens), key=len, reverse=True
    )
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


def pack(examples: Sequence[Example], backend: Backend) -> Pack:
    *starts, end = np.cumsum([0, *map(len, examples)]).tolist()
    runs = [Run(example.ids, 0, start) for example, start in zip(examples, starts, strict=True)]
    layout = lay_out(runs, backend, spare_key=end)
    (trained,) = np.nonzero(np.concatenate([example.trained for example in examples]))
    size = backend.bucket(len(trained))
    ids = layout.tokens[0]
    rows, labels = padded(trained - 1, size), padded(ids[trained], size)
    return Pack(examples, layout.tokens, rows, labels, len(trained))


@dataclass(frozen=True)
class Packer:
    """Packs any `group` of a data set's examples, within limits that are known beforehand."""

    backend: Backend
    micro_tokens: int
    limits: Limits

    @staticmethod
    def for_data(
        examples: Sequence[Example], group: int, micro_tokens: int, backend: Backend
    ) -> "Packer":
        lengths = np.sort(lengths_of(examples))[::-1][:group].tolist()
        tokens = max(lengths[0], min(micro_tokens, sum(lengths)))
        return Packer(backend, micro_tokens, limits_for(backend, tokens, len(lengths), lengths[0]))

    @staticmethod
    def for_reading(examples: Sequence[Example], micro_tokens: int, backend: Backend) -> "Packer":
        """For going through the examples in order, without training on them."""
        return Packer.for_data(examples, READING_GROUP, micro_tokens, backend)

    def read(self, examples: Sequence[Example]) -> Iterator[Pack]:
        for start in range(0, len(examples), READING_GROUP):
            yield from self(list(examples[start : start + READING_GROUP]))

    def __call__(self, examples: Sequence[Example]) -> list[Pack]:
        return [pack(part, self.backend) for part in divide(examples, self.micro_tokens)]
