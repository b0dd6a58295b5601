"""The geometry of the pages' SVG charts."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from entrenar.text import figure

LEFT, RIGHT, TOP, BOTTOM = 62, 462, 10, 190  # of the plot, in a picture of 480 by 216
MOST_POINTS = 400
TICKS = 5  # at most, roughly


class Line(NamedTuple):
    name: str
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: Mapping[str, Sequence[tuple[int, float]]]) -> Chart | None:
    """Lay out series of (step, value). A long one is drawn as the means of equal stretches."""
    means = {
        name: np.array([x.mean(0) for x in np.array_split(points, min(len(points), MOST_POINTS))])
        for name, points in series.items()
        if points
    }
    if not means:
        return None
    steps, values = np.concatenate(list(means.values())).T
    xs = _ticks(0, steps.max(), least_gap=1)
    ys = _ticks(min(values.min(), 0), values.max())

    def across(x: float) -> float:
        return round(float(np.interp(x, (0, steps.max()), (LEFT, RIGHT))), 1)

    def down(y: float) -> float:
        return round(float(np.interp(y, (ys[0], ys[-1]), (BOTTOM, TOP))), 1)

    lines = [Line(name, [(across(x), down(y)) for x, y in xy]) for name, xy in means.items()]
    x_ticks = [(across(x), figure(x)) for x in xs if x <= steps.max()]
    return Chart(title, lines, x_ticks, [(down(y), figure(y)) for y in ys])


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """Return round numbers that span `low` and `high`."""
    rough = max((high - low) / TICKS, least_gap) or 1
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
    first = math.floor(low / gap)
    return [n * gap for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]
