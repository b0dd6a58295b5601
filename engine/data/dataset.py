"""Some sources as one sequence of examples, and the order in which training takes them."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.data.problems import Problems
from engine.data.sources import Source
from engine.data.store import Examples
from engine.data.tokenising import LengthLimit, Report, tokenised
from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.seeds import Purpose, stream

MOST_ROWS = 10**8
ROW_BYTES = 125  # its entry in the index before and after repeating, and its place in the order


class LabelUse(NamedTuple):
    label: str | list[str]
    rows: int
    file: str  # of the first of those
    line: int


@dataclass(frozen=True)
class Dataset:
    sources: Sequence[Source]
    distinct: Examples  # without what `repeat` adds
    examples: Examples

    @staticmethod
    def load_all(
        groups: Sequence[Sequence[Source]],
        encoder: Encoder,
        limit: LengthLimit,
        report: Report,
    ) -> list[Dataset]:
        """One of each group. A single error lists the bad rows of them all."""
        problems = Problems()
        stores = [
            [tokenised(x, encoder, limit, problems, report) for x in group] for group in groups
        ]
        problems.raise_any()
        datasets = []
        for sources, found in zip(groups, stores, strict=True):
            for source, store in zip(sources, found, strict=True):
                if not store or not len(store.rows):
                    message = f"every row is longer than {limit.tokens:,} tokens; {limit.advice}"
                    raise InputError(message, source.name)
            datasets.append(Dataset._repeating(sources, Examples.of([x for x in found if x])))
        return datasets

    @staticmethod
    def _repeating(sources: Sequence[Source], distinct: Examples) -> Dataset:
        if all(source.repeat == 1 for source in sources):
            return Dataset(sources, distinct, distinct)
        rows = [np.flatnonzero(distinct.rows["store"] == i) for i in range(len(sources))]
        if sum(len(x) * source.repeat for x, source in zip(rows, sources, strict=True)) > MOST_ROWS:
            raise InputError(f"repeat would make more than {MOST_ROWS:,} rows; use more epochs")
        order = [np.tile(x, source.repeat) for x, source in zip(rows, sources, strict=True)]
        return Dataset(sources, distinct, distinct[np.concatenate(order)])

    def hold_out(self, fraction: float) -> tuple[Dataset, Dataset]:
        """The rest, and that share of its rows: the same ones whatever a run's seed."""
        rows = len(self.distinct)
        if rows < 2:
            raise InputError("one row cannot be split into training and validation data")
        held = stream(0, Purpose.SPLIT).permutation(rows) < np.clip(
            round(fraction * rows), 1, rows - 1
        )
        val = replace(self, distinct=self.distinct[held], examples=self.distinct[held])
        return Dataset._repeating(self.sources, self.distinct[~held]), val

    @property
    def tokens(self) -> int:
        return int(self.examples.lengths.sum())

    @property
    def trained_tokens(self) -> int:
        return int(self.examples.rows["trained"].sum())

    @property
    def nbytes(self) -> int:
        return len(self.examples) * ROW_BYTES

    @property
    def sha256(self) -> str:
        """Of its file; of several, that of their digests."""
        digests = [file.sha256 for source in self.sources for file in source.files]
        return (
            digests[0]
            if len(digests) == 1
            else hashlib.sha256(" ".join(digests).encode()).hexdigest()
        )

    @property
    def fingerprint(self) -> str:
        """Of its tokens, and of which are trained, in order."""
        return hashlib.sha256(self.examples.rows["digest"].tobytes()).hexdigest()

    def total(self, note: str) -> Counter[str]:
        """Over its sources, of their shapes, doubts, counts, or fields used and ignored."""
        return sum((Counter(store.notes[note]) for store in self.examples.stores), Counter[str]())

    @property
    def labels(self) -> list[LabelUse]:
        """Each label that occurs, once for each source."""
        return [
            LabelUse(json.loads(label), rows, store.files[file], line)
            for store in self.examples.stores
            for label, (rows, file, line) in store.notes["labels"].items()
        ]

    @property
    def token_ids(self) -> HostArray:
        """Those that occur."""
        return np.unique(np.concatenate([store.notes["tokens"] for store in self.examples.stores]))

    @property
    def duplicates(self) -> HostArray:
        """The numbers of the distinct rows that equal an earlier one, token for token."""
        digests = self.distinct.rows["digest"]
        ordered = np.sort(digests)
        alike = np.flatnonzero(np.isin(digests, ordered[1:][ordered[1:] == ordered[:-1]]))
        return np.delete(alike, np.unique(digests[alike], return_index=True)[1])

    def shared_with(self, other: Dataset) -> HostArray:
        """The numbers of those that `other` has too."""
        return np.flatnonzero(np.isin(self.distinct.rows["digest"], other.distinct.rows["digest"]))


def batches(
    examples: Sequence[Example], size: int, seed: int | None, done: int = 0, repeats: int = 1
) -> Iterator[list[Example]]:
    """Those after the first `done`, where each comes `repeats` times in a row."""
    distinct = _batches(examples, size, seed, done // repeats)
    return islice((batch for batch in distinct for _ in range(repeats)), done % repeats, None)


def _batches(
    examples: Sequence[Example], size: int, seed: int | None, done: int
) -> Iterator[list[Example]]:
    """An epoch may end in a short one. No seed: in file order."""
    first_epoch, done = divmod(done, -(-len(examples) // size))
    for epoch in count(first_epoch):
        order = np.arange(len(examples))
        if seed is not None:
            stream(seed, Purpose.ORDER, epoch).shuffle(order)
        for start in range(done * size if epoch == first_epoch else 0, len(order), size):
            yield [examples[index] for index in order[start : start + size]]
