"""A tokenised row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.data.rows import IGNORED_LABEL
from engine.graph.dtypes import HostArray


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    ids: HostArray
    trained: HostArray  # whether each token is predicted; never the first, as nothing precedes it
    file: str = ""
    line: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained_count(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def last_answer(self) -> slice:
        """Its last run of trained tokens."""
        edges = np.flatnonzero(np.diff(self.trained, append=False)) + 1
        return slice(*edges[-2:].tolist())

    @property
    def labels(self) -> HostArray:
        return np.where(self.trained, self.ids, IGNORED_LABEL)


def lengths_of(examples: Sequence[Example]) -> HostArray:
    """Those that are stored know them without being read."""
    known = getattr(examples, "lengths", None)
    return np.fromiter(map(len, examples), np.int64) if known is None else np.asarray(known)
