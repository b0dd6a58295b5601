"""Saying in words and in a table whether one model is better than another."""

from collections.abc import Mapping

from engine.train.objectives.base import Scores
from engine.train.statistics import Difference, improvement
from entrenar.text import figure

INTERVAL = "95% interval"


def difference_cells(metric: str, difference: Difference) -> list[str]:
    """Return a table's cells for a difference: its value, its interval and a verdict."""
    value, low, high = ("+" * (x > 0) + figure(x) for x in difference)
    return [value, f"{low} to {high}", _verdict(metric, difference)]


def comparison_rows(
    old: Scores, new: Scores, differences: Mapping[str, Difference]
) -> list[list[str]]:
    """Return a table's row for each metric: its name, its two values, and their difference."""
    return [
        [name, f"{old[name]:z.4f}", f"{new[name]:z.4f}", *difference_cells(name, difference)]
        for name, difference in differences.items()
    ]


def _verdict(metric: str, difference: Difference) -> str:
    if not any(difference):
        return "the same"
    gains = [improvement(metric, bound) for bound in (difference.low, difference.high)]
    return "better" if min(gains) > 0 else "worse" if max(gains) < 0 else "no clear difference"
