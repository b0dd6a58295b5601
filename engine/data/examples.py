"""The tokenized example, which is the unit that batches and packs are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from engine.data.rows import IGNORED_LABEL
from engine.graph.dtypes import HostArray

# An example's token counts: in all, in its longest sequence, and with a pair's common prefix once.
# Then the number of its sequences.
SIZES = np.dtype([(name, "<i4") for name in ("length", "longest", "distinct", "sequences")])


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    """A tokenized sequence, or a row's several end to end. It is never split over packs."""

    ids: HostArray
    loss_mask: HostArray  # whether each token is predicted; never the first, as nothing precedes it
    file: str = ""
    line: int = 0
    # What the task needs besides tokens: in the token cache, a label, or a prompt's "answer" and
    # "columns". A task may attach other data to the examples that it makes.
    metadata: Any = None
    starts: tuple[int, ...] = ()  # of each sequence after the first
    type_start: int = 0  # the index in each sequence from which the token type is 1, or 0

    @classmethod
    def joined(cls, parts: Sequence[Self], metadata: Any = None) -> Self:
        """Return one example of several sequences."""
        ids, mask = np.concatenate([x.ids for x in parts]), [x.loss_mask for x in parts]
        starts = tuple(accumulate(map(len, parts[:-1])))
        example = cls(ids, np.concatenate(mask), metadata=metadata, starts=starts)
        return replace(example, type_start=parts[0].type_start)

    @classmethod
    def untrained(cls, ids: Sequence[int], metadata: Any = None) -> Self:
        return cls(np.array(ids, np.int32), np.zeros(len(ids), bool), metadata=metadata)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def rejected_start(self) -> int:
        """The index of a preference pair's second sequence."""
        return self.starts[0]

    @property
    def sequences(self) -> "list[Example]":
        if not self.starts:
            return [self]
        parts = (slice(*bounds) for bounds in pairwise((0, *self.starts, len(self))))
        return [
            Example(
                self.ids[x], self.loss_mask[x], self.file, self.line, type_start=self.type_start
            )
            for x in parts
        ]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The counts that `SIZES` describes."""
        if not self.starts:
            return len(self), len(self), len(self), 1
        parts = [x.ids for x in self.sequences]
        return len(self), max(map(len, parts)), len(self) - common_length(*parts[:2]), len(parts)

    @property
    def token_types(self) -> HostArray:
        positions = np.concatenate([np.arange(len(x)) for x in self.sequences])
        return (positions >= (self.type_start or len(self))).astype(np.int32)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def scored(self) -> HostArray:
        """The positions whose output is used: those before a trained token, or else each last."""
        (trained,) = np.nonzero(self.loss_mask)
        return trained - 1 if len(trained) else np.array([*self.starts, len(self)]) - 1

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
        return Example.joined(cut) if self.starts else cut[0]


def common_length(a: HostArray, b: HostArray) -> int:
    """Return the length of the common prefix of two arrays of token ids."""
    length = min(len(a), len(b))
    (differences,) = np.nonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def sizes_of(examples: Sequence[Example]) -> HostArray:
    """Return a `SIZES` record for each example. Stored examples are not read for this."""
    known: HostArray | None = getattr(examples, "rows", None)
    return np.array([example.sizes for example in examples], SIZES) if known is None else known
