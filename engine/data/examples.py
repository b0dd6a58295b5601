"""A tokenised row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from engine.data.rows import IGNORED_LABEL
from engine.graph.dtypes import HostArray

# Of an example's tokens: all, those of its longest sequence, and all but a prefix that repeats.
SIZES = np.dtype([("length", "<i4"), ("longest", "<i4"), ("distinct", "<i4")])


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    """One sequence, or the two of a pair end to end. It is always computed in one piece."""

    ids: HostArray
    trained: HostArray  # whether each token is predicted; never the first, as nothing precedes it
    file: str = ""
    line: int = 0
    # What its task needs besides tokens. Stored, it is a label, or a prompt's "answer" and
    # "columns". An objective may put its own on the examples that it makes.
    note: Any = None
    seam: int = 0  # where a second sequence begins

    @staticmethod
    def pair(first: Example, second: Example) -> Example:
        ids, trained = np.append(first.ids, second.ids), np.append(first.trained, second.trained)
        return Example(ids, trained, seam=len(first))

    @staticmethod
    def untrained(ids: Sequence[int], note: Any = None) -> Example:
        return Example(np.array(ids, np.int32), np.zeros(len(ids), bool), note=note)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def sequences(self) -> list[Example]:
        if not self.seam:
            return [self]
        parts = slice(self.seam), slice(self.seam, None)
        return [Example(self.ids[x], self.trained[x], self.file, self.line) for x in parts]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """As SIZES describes."""
        if not self.seam:
            return len(self), len(self), len(self)
        first, rest = self.ids[: self.seam], self.ids[self.seam :]
        return len(self), max(len(first), len(rest)), len(self) - common_length(first, rest)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def scored(self) -> HostArray:
        """The positions whose output counts: those before a trained token, or else the last."""
        (trained,) = np.nonzero(self.trained)
        return trained - 1 if len(trained) else np.array([len(self) - 1])

    @property
    def last_answer(self) -> slice:
        """Its last run of trained tokens."""
        edges = np.flatnonzero(np.diff(self.trained, append=False)) + 1
        return slice(*edges[-2:].tolist())

    @property
    def labels(self) -> HostArray:
        return np.where(self.trained, self.ids, IGNORED_LABEL)

    def truncated(self, most: int) -> Example:
        cut = [replace(x, ids=x.ids[:most], trained=x.trained[:most]) for x in self.sequences]
        return Example.pair(*cut) if self.seam else cut[0]


def common_length(a: HostArray, b: HostArray) -> int:
    """Of the prefix that they both have."""
    length = min(len(a), len(b))
    (differences,) = np.nonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def sizes_of(examples: Sequence[Example]) -> HostArray:
    """Records of SIZES. Examples that are stored know them without being read."""
    known: HostArray | None = getattr(examples, "rows", None)
    return np.array([example.sizes for example in examples], SIZES) if known is None else known
