"""A slice of a split's rows, written as `datasets` has it: `train[:10%]` or `train[100:200]`."""

import re
import sys
from typing import NamedTuple

_SPLIT = re.compile(r"([^\[\]+]+?)(?:\[(-?\d[\d_]{0,15}%?)?:(-?\d[\d_]{0,15}%?)?\])?")


class RowSlice(NamedTuple):
    """The bounds of a slice. As in Python, a negative one counts from the end."""

    start: int | None
    stop: int | None
    is_percent: bool

    @property
    def needs_count(self) -> bool:
        """Whether its rows depend on how many there are."""
        return self.is_percent or min(self.start or 0, self.stop or 0) < 0

    def rows(self, count: int = sys.maxsize) -> range:
        """Return the indices that it selects, of `count` rows."""
        bounds = [x and round(x * count / 100) if self.is_percent else x for x in self[:2]]
        return range(count)[slice(*bounds)]


def parse_split(text: str) -> tuple[str, RowSlice | None]:
    """Return a split's name and its slice, or raise ValueError."""
    if not (found := _SPLIT.fullmatch(text.replace(" ", ""))):
        raise ValueError("should be a split, perhaps with a slice: train[:1000] or train[-10%:]")
    name, *written = found.groups()
    if not any(written):
        return name, None
    start, stop = (int(x.rstrip("%")) if x else None for x in written)
    is_percent = "%" in text
    if is_percent and max(abs(start or 0), abs(stop or 0)) > 100:
        raise ValueError("should have percentages of at most 100")
    return name, RowSlice(start, stop, is_percent)
