"""A data set made from one or more sources, and the order in which training draws batches."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from engine.data import splitting
from engine.data.cache.store import Examples
from engine.data.cache.token_cache import TokenCache
from engine.data.examples import Example
from engine.data.labels import spelling_key
from engine.data.row_errors import RowErrors
from engine.data.source_reader import LengthLimit, Progress, Record, SourceReader
from engine.data.sources import Source
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.seeds import Purpose, make_rng

MAX_ROWS = 10**8
ROW_BYTES = 183  # its entry in the index before and after repeating, and its place in the order


class LabelUse(NamedTuple):
    """A label of one source, with its count of rows and the place of the first."""

    label: str | list[str]
    rows: int
    file: str
    line: int


@dataclass(frozen=True)
class Dataset:
    """The tokenized examples of one or more sources, with statistics on them."""

    sources: Sequence[Source]
    distinct: Examples  # each row once, without the copies that `Source.repeat` adds
    examples: Examples
    limit: LengthLimit  # that it was read with

    @classmethod
    def load_all(
        cls,
        groups: Sequence[Sequence[Source]],
        tokenizer: ExampleTokenizer,
        limit: LengthLimit,
        progress: Progress,
    ) -> list[Self]:
        """Load a data set from each group of sources. One error lists the bad rows of them all."""
        errors = RowErrors()
        cache = TokenCache(tokenizer, limit)
        stores = [[cache.store(x, errors, progress) for x in group] for group in groups]
        errors.raise_any()
        datasets = []
        for sources, found in zip(groups, stores, strict=True):
            for source, store in zip(sources, found, strict=True):
                if not store or not len(store.rows):
                    message = f"every row is longer than {limit.tokens:,} tokens; {limit.advice}"
                    raise InputError(message, source.name)
            examples = Examples.of([x for x in found if x])
            datasets.append(cls._with_repeats(sources, examples, limit))
        return datasets

    @classmethod
    def _with_repeats(
        cls, sources: Sequence[Source], distinct: Examples, limit: LengthLimit
    ) -> Self:
        if all(source.repeat == 1 for source in sources):
            return cls(sources, distinct, distinct, limit)
        rows = [np.flatnonzero(distinct.rows["store"] == i) for i in range(len(sources))]
        if sum(len(x) * source.repeat for x, source in zip(rows, sources, strict=True)) > MAX_ROWS:
            raise InputError(f"repeat would make more than {MAX_ROWS:,} rows; use more epochs")
        order = [np.tile(x, source.repeat) for x, source in zip(rows, sources, strict=True)]
        return cls(sources, distinct, distinct[np.concatenate(order)], limit)

    def hold_out(self, fraction: float, by: Literal["prompt", "row"]) -> tuple[Self, Self]:
        """Split into training and validation sets, with about `fraction` of rows in the latter."""
        rows = self.distinct.rows
        if by == "prompt":
            held = splitting.held_out(splitting.by_prompt(rows, fraction), self._classes, fraction)
        else:
            held = splitting.held_out(np.arange(len(rows)), np.zeros(len(rows), int), fraction)
        val = replace(self, distinct=self.distinct[held], examples=self.distinct[held])
        return self._with_repeats(self.sources, self.distinct[~held], self.limit), val

    def selection(self, count: int | None = None) -> list[Source]:
        """Return sources that give exactly these rows, or the first `count`, to any tokenizer."""
        rows = self.distinct.rows[:count]
        numbers = (rows["number"][rows["store"] == i].tolist() for i in range(len(self.sources)))
        return [
            replace(source, slice=None, limit=None, sample=None, repeat=1, numbers=tuple(own))
            for source, own in zip(self.sources, numbers, strict=True)
            if own
        ]

    def records(self, tokenizer: ExampleTokenizer, count: int | None = None) -> list[Record]:
        """Read these rows, or the first `count`, from their files again."""
        errors, sources = RowErrors(), self.selection(count)
        readers = (SourceReader(source, tokenizer, self.limit, errors) for source in sources)
        records = [record for reader in readers for record in reader.records()]
        errors.raise_any()
        return records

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
        """The SHA-256 of the data file, or of the files' digests if there are several."""
        digests = [file.sha256 for source in self.sources for file in source.files]
        joined = " ".join(digests)
        return joined if len(digests) == 1 else hashlib.sha256(joined.encode()).hexdigest()

    @property
    def fingerprint(self) -> str:
        """A digest of the examples' tokens, loss masks and metadata, in order."""
        return hashlib.sha256(self.examples.rows["digest"].tobytes()).hexdigest()

    def total(self, stat: str) -> Counter[str]:
        """Sum a statistic over the sources: formats, warnings, counts, used or ignored."""
        return sum((Counter(store.notes[stat]) for store in self.examples.stores), Counter[str]())

    @property
    def labels(self) -> list[LabelUse]:
        """The labels of each source in turn, with the number of rows that each has here."""
        found = [
            (json.loads(label), store.files[file], line)
            for store in self.distinct.stores
            for label, (_, file, line) in store.notes["labels"].items()
        ]
        counts = np.bincount(self._label_indices, minlength=len(found)).tolist()
        return [LabelUse(x, n, *place) for (x, *place), n in zip(found, counts, strict=False)]

    @property
    def _label_indices(self) -> HostArray:
        """The index in `labels` of each row's label."""
        counts = [len(store.notes["labels"]) for store in self.distinct.stores]
        rows = self.distinct.rows
        indices: HostArray = np.cumsum([0, *counts])[rows["store"]] + rows["label"]
        return indices

    @property
    def _classes(self) -> HostArray:
        """The class id of each row, which is 0 for rows without a class."""
        names = [spelling_key(str(use.label)) for use in self.labels] or [""]
        return np.unique(names, return_inverse=True)[1][self._label_indices]

    @property
    def template_variables(self) -> dict[str, Any]:
        """The chat_template_kwargs on which all rows agree."""
        first, *others = (store.notes["variables"] or {} for store in self.examples.stores)
        return {name: x for name, x in first.items() if all(y.get(name) == x for y in others)}

    @property
    def token_ids(self) -> HostArray:
        """The sorted ids of all tokens that occur in the data set."""
        return np.unique(np.concatenate([store.notes["tokens"] for store in self.examples.stores]))

    @property
    def duplicates(self) -> HostArray:
        """The indices in `distinct` of rows that equal an earlier row, token for token."""
        digests = self.distinct.rows["digest"]
        ordered = np.sort(digests)
        alike = np.flatnonzero(np.isin(digests, ordered[1:][ordered[1:] == ordered[:-1]]))
        return np.delete(alike, np.unique(digests[alike], return_index=True)[1])

    def trains_same_tokens(self, other: Self) -> bool:
        """Whether each row has the same trained tokens in both, so that their losses compare."""
        trained = ((x.ids[x.loss_mask] for x in data.examples) for data in (self, other))
        return len(self.examples) == len(other.examples) and all(map(np.array_equal, *trained))

    def shared_with(self, other: Self) -> HostArray:
        """Return the indices in `distinct` of rows that are also in `other`."""
        digests = other.distinct.rows["digest"]
        return np.flatnonzero(np.isin(self.distinct.rows["digest"], digests))


def batches(
    examples: Sequence[Example], size: int, seed: int | None, done: int = 0, repeats: int = 1
) -> Iterator[list[Example]]:
    """Yield batches without end, each `repeats` times in a row, skipping the first `done`."""
    distinct = _batches(examples, size, seed, done // repeats)
    return islice((batch for batch in distinct for _ in range(repeats)), done % repeats, None)


def _batches(
    examples: Sequence[Example], size: int, seed: int | None, done: int
) -> Iterator[list[Example]]:
    """Yield batches, in file order if `seed` is None. An epoch's last batch may be short."""
    first_epoch, done = divmod(done, -(-len(examples) // size))
    for epoch in count(first_epoch):
        order = np.arange(len(examples))
        if seed is not None:
            make_rng(seed, Purpose.ORDER, epoch).shuffle(order)
        for start in range(done * size if epoch == first_epoch else 0, len(order), size):
            yield [examples[index] for index in order[start : start + size]]
