"""Some sources as one sequence of examples, and the order in which training takes them."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from engine.data import splitting
from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.data.labels import spelling_key
from engine.data.problems import Problems
from engine.data.source_reader import LengthLimit, Report
from engine.data.sources import Source
from engine.data.store import Examples
from engine.data.tokenising import TokenCache
from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.seeds import Purpose, stream

MOST_ROWS = 10**8
ROW_BYTES = 175  # its entry in the index before and after repeating, and its place in the order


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
        cache = TokenCache(encoder, limit)
        stores = [[cache.store(x, problems, report) for x in group] for group in groups]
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

    def hold_out(self, fraction: float, by: Literal["prompt", "row"]) -> tuple[Dataset, Dataset]:
        """Return the rest, and about that share of its rows for validation."""
        rows = self.distinct.rows
        if by == "prompt":
            held = splitting.held_out(splitting.by_prompt(rows, fraction), self._classes, fraction)
        else:
            held = splitting.held_out(np.arange(len(rows)), np.zeros(len(rows), int), fraction)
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
        """Each label that its sources have, once for each source, with its rows here."""
        found = [
            (json.loads(label), store.files[file], line)
            for store in self.distinct.stores
            for label, (_, file, line) in store.notes["labels"].items()
        ]
        counts = np.bincount(self._label_numbers, minlength=len(found)).tolist()
        return [LabelUse(x, rows, *place) for (x, *place), rows in zip(found, counts, strict=False)]

    @property
    def _label_numbers(self) -> HostArray:
        """Each row's place in `labels`."""
        counts = [len(store.notes["labels"]) for store in self.distinct.stores]
        rows = self.distinct.rows
        numbers: HostArray = np.cumsum([0, *counts])[rows["store"]] + rows["label"]
        return numbers

    @property
    def _classes(self) -> HostArray:
        """A number for each row's class; 0 where rows have none."""
        names = [spelling_key(str(use.label)) for use in self.labels] or [""]
        return np.unique(names, return_inverse=True)[1][self._label_numbers]

    @property
    def template_variables(self) -> dict[str, Any]:
        """The values that every row's chat_template_kwargs has."""
        first, *others = (store.notes["variables"] or {} for store in self.examples.stores)
        return {name: x for name, x in first.items() if all(y.get(name) == x for y in others)}

    @property
    def token_ids(self) -> HostArray:
        """The ids of the tokens that occur in it."""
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
