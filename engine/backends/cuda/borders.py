"""Laying adapters' factors in the borders of their weights' frames."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from engine.backends import geometry
from engine.backends.cuda.launches import (
    MOST_PARTS,
    KernelLaunch,
    Work,
    aligned_width,
    arguments,
    kernel_file,
    program,
    words,
)
from engine.graph.array import Array

AT_ONCE, THREADS = 22, 256  # borders in a launch
MOST_BLOCKS = 1024


class Border(NamedTuple):
    place: Array
    factors: Sequence[Array]
    corners: Sequence[tuple[int, int]]  # each factor's first row and column

    @property
    def width(self) -> int:
        return aligned_width([self.place, *self.factors])

    @property
    def source(self) -> str:
        return program(kernel_file("border.cu"), self.width, self.place.dtype)

    @property
    def fields(self) -> list[int]:
        pairs = zip(self.factors, self.corners, strict=True)
        factors = chain(*((*geometry.as_rows(x), *corner) for x, corner in pairs))
        return [
            *geometry.as_rows(self.place),
            *factors,
            *[0] * 6 * (MOST_PARTS - len(self.factors)),
        ]


def lay(*borders: Border) -> KernelLaunch:
    """They must have one source."""
    fields = [border.fields for border in borders]
    fields += fields[:1] * (AT_ONCE - len(borders))
    pieces = max(x.place.size // x.width for x in borders)
    share = min(-(-pieces // THREADS), MOST_BLOCKS // len(borders))
    values = words([*chain(*fields)]), *arguments(share)
    return KernelLaunch(borders[0].source, "lay_borders", share * len(borders), THREADS, values)


def laid_first(work: Sequence[Work | Border]) -> list[Work]:
    """A border that is left among the work holds throughout it, so a few launches lay them all."""
    alike: dict[str, dict[int, Border]] = defaultdict(dict)
    for border in (item for item in work if isinstance(item, Border)):
        alike[border.source][border.place.address] = border
    groups = [list(borders.values()) for borders in alike.values()]
    first = [
        lay(*x[start : start + AT_ONCE]) for x in groups for start in range(0, len(x), AT_ONCE)
    ]
    return [*first, *(item for item in work if not isinstance(item, Border))]
