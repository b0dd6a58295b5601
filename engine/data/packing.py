"""Dividing examples into packs, each of which is computed at once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.data.demand import Demand
from engine.data.examples import Example
from engine.data.layout import (
    TOKEN_SPECS,
    Limits,
    Run,
    lay_out,
    limits_for,
    most_padding,
    padded,
    padding_lengths,
)
from engine.data.prefixes import branches, divide_sharing
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec

ROW_SPEC = Spec(("rows",), dtypes.int32)
KEY_SPEC = Spec(("keys",), dtypes.int32)  # for each sequence in turn, the rows that it attends to
READING_GROUP = 31  # examples packed at a time; with the padding's span, a power of two
SPARE_REUSE = 1.5  # for groups that share more than those that were sampled


class Pack(NamedTuple):
    examples: Sequence[Example]
    tokens: Sequence[HostArray]  # as TOKEN_SPECS describes; with shared prefixes, then KEY_SPEC
    rows: HostArray  # of the examples' scored tokens, in order and padded
    labels: HostArray  # their successors
    scored: int  # how many of the rows are real
    computed: int  # and of the tokens

    @property
    def inputs(self) -> list[HostArray]:
        return [self.rows, self.labels, *self.tokens]

    @property
    def spans(self) -> int:
        """The number of its spans, which is at least that of its sequences."""
        return len(self.tokens[2])

    def by_example(self, values: HostArray) -> list[HostArray]:
        """From a value for each row."""
        return np.split(values, np.cumsum([len(x.scored) for x in self.examples]))[:-1]


def pack_specs(limits: Limits) -> list[Spec]:
    """Of `Pack.inputs`."""
    return [ROW_SPEC, ROW_SPEC, *TOKEN_SPECS, *[KEY_SPEC] * ("keys" in limits.sizes)]


def reading_groups(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """For going through the examples in order, without training on them."""
    return (list(examples[i : i + READING_GROUP]) for i in range(0, len(examples), READING_GROUP))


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


def _apart(sequences: Sequence[HostArray], backend: Backend) -> tuple[list[HostArray], HostArray]:
    """The model's inputs, and the row in which each of the sequences' tokens is computed."""
    *starts, end = np.cumsum([0, *map(len, sequences)]).tolist()
    runs = [Run(ids, 0, start) for ids, start in zip(sequences, starts, strict=True)]
    return [*lay_out(runs, padding_lengths(backend, runs), end).tokens], np.arange(end)


def _sharing(sequences: Sequence[HostArray], backend: Backend) -> tuple[list[HostArray], HostArray]:
    """The same, where a sequence computes only its own tokens and gathers the others' keys."""
    tree, runs, seen, keys = branches(sequences), [], [], 0
    for number, shared, rows in tree:
        if len(own := sequences[number][shared:]):
            runs.append(Run(own, shared, keys))
            seen.append(rows)
            keys += len(rows)
    padding = padding_lengths(backend, runs, len(sequences), least=1)  # spare keys need a query
    real, spare = sum(len(run.ids) for run in runs), sum(padding)
    spare_keys = backend.bucket(keys + spare) - keys
    layout = lay_out(runs, padding, keys, spare_keys - spare)
    key_rows = np.concatenate([*seen, real + np.arange(spare_keys) % spare])
    in_order = sorted(tree, key=lambda branch: branch.number)
    return [*layout.tokens, key_rows], np.concatenate([branch.rows for branch in in_order])


@dataclass(frozen=True)
class Packer:
    """Packs any group of a data set's examples, within limits that are known beforehand."""

    backend: Backend
    micro_tokens: int
    limits: Limits
    most_keys: int | None = None  # the tokens that a pack may stand for, if prefixes are shared

    @staticmethod
    def meeting(demand: Demand, micro_tokens: int, backend: Backend) -> Packer:
        tokens = max(demand.indivisible, min(micro_tokens, demand.tokens))
        if demand.sharing is None:
            limits = limits_for(backend, tokens, demand.sequences, demand.longest)
            return Packer(backend, micro_tokens, limits)
        limits = limits_for(backend, tokens + 1, demand.sequences, demand.longest)
        keys = min(demand.tokens, math.ceil(SPARE_REUSE * demand.sharing.reuse * tokens))
        keys = max(keys, demand.length)
        most = backend.bucket(keys + limits.padding + 1)
        longest = max(demand.longest, limits.padding + 1 + most_padding(backend, most))
        sizes = {**limits.sizes, "keys": most, "rows": most}
        return Packer(backend, micro_tokens, Limits(sizes, longest, limits.padding), keys)

    @staticmethod
    def for_reading(examples: Sequence[Example], backend: Backend) -> Packer:
        """It shares no prefixes."""
        return Packer.meeting(Demand.of(examples, READING_GROUP), backend.micro_tokens, backend)

    def read(self, examples: Sequence[Example]) -> Iterator[Pack]:
        return (pack for group in reading_groups(examples) for pack in self(group))

    def __call__(self, examples: Sequence[Example]) -> Iterator[Pack]:
        if self.most_keys is None or not examples:
            return map(self._pack, divide(examples, self.micro_tokens))
        return map(self._pack, divide_sharing(examples, self.micro_tokens, self.most_keys))

    def _pack(self, examples: Sequence[Example]) -> Pack:
        sequences = [x.ids for example in examples for x in example.sequences]
        tokens, rows = (_apart if self.most_keys is None else _sharing)(sequences, self.backend)
        starts = np.cumsum([0, *map(len, examples)])
        scored = np.concatenate([x.scored + i for x, i in zip(examples, starts, strict=False)])
        successors = np.concatenate([*sequences, [0]])[scored + 1]
        size, computed = self.backend.bucket(len(scored)), int(rows.max()) + 1
        chosen, labels = padded(rows[scored], size), padded(successors, size)
        return Pack(examples, tokens, chosen, labels, len(scored), computed)
