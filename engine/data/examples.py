"""The tokenized example, which is the unit that batches and packs are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from engine.data.rows import IGNORED_LABEL
from engine.graph.dtypes import HostArray

# An example's token counts: in all, in its longest sequence, and with a pair's common prefix once.
SIZES = np.dtype([("length", "<i4"), ("longest", "<i4"), ("distinct", "<i4")])


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    """A tokenized sequence, or a preference pair's two end to end. It is never split over packs."""

    ids: HostArray
    loss_mask: HostArray  # whether each token is predicted; never the first, as nothing precedes it
    file: str = ""
    line: int = 0
    # What the task needs besides tokens: in the token cache, a label, or a prompt's "answer" and
    # "columns". A task may attach other data to the examples that it makes.
    metadata: Any = None
    rejected_start: int = 0  # the index of a pair's second sequence; 0 if there is none

    @classmethod
    def pair(cls, first: Self, second: Self) -> Self:
        ids = np.append(first.ids, second.ids)
        return cls(ids, np.append(first.loss_mask, second.loss_mask), rejected_start=len(first))

    @classmethod
    def untrained(cls, ids: Sequence[int], metadata: Any = None) -> Self:
        return cls(np.array(ids, np.int32), np.zeros(len(ids), bool), metadata=metadata)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def sequences(self) -> "list[Example]":
        if not self.rejected_start:
            return [self]
        parts = slice(self.rejected_start), slice(self.rejected_start, None)
        return [Example(self.ids[x], self.loss_mask[x], self.file, self.line) for x in parts]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The three token counts that `SIZES` describes."""
        if not self.rejected_start:
            return len(self), len(self), len(self)
        first, rest = self.ids[: self.rejected_start], self.ids[self.rejected_start :]
        return len(self), max(len(first), len(rest)), len(self) - common_length(first, rest)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def scored(self) -> HostArray:
        """The positions whose output is used: those before a trained token, or else the last."""
        (trained,) = np.nonzero(self.loss_mask)
        return trained - 1 if len(trained) else np.array([len(self) - 1])

    @property
    def last_answer(self) -> slice:
        """The slice of the last stretch of trained tokens."""
        edges = np.flatnonzero(np.diff(self.loss_mask, append=False)) + 1
        return slice(*edges[-2:].tolist())

    @property
    def labels(self) -> HostArray:
        return np.where(self.loss_mask, self.ids, IGNORED_LABEL)

    def truncated(self, max_length: int) -> "Example":
        kept = slice(max_length)
        cut = [replace(x, ids=x.ids[kept], loss_mask=x.loss_mask[kept]) for x in self.sequences]
        return Example.pair(*cut) if self.rejected_start else cut[0]


def common_length(a: HostArray, b: HostArray) -> int:
    """Return the length of the common prefix of two arrays of token ids."""
    length = min(len(a), len(b))
    (differences,) = np.nonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def sizes_of(examples: Sequence[Example]) -> HostArray:
    """Return a `SIZES` record for each example. Stored examples are not read for this."""
    known: HostArray | None = getattr(examples, "rows", None)
    return np.array([example.sizes for example in examples], SIZES) if known is None else known
