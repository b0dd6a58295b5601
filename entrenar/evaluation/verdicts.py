"""Saying in words and in a table whether one model is better than another."""

from collections.abc import Iterator, Mapping, Sequence

from engine.train.statistics import Difference, improvement
from entrenar.text import figure

INTERVAL = "95% interval"


def verdict(metric: str, difference: Sequence[float]) -> str:
    """Return "better" or "worse" if a `Difference`'s whole interval is, or else that it is not."""
    gains = [improvement(metric, bound) for bound in difference[1:]]
    if not any(difference):
        return "the same"
    return "better" if min(gains) > 0 else "worse" if max(gains) < 0 else "no clear difference"


def signed(number: float) -> str:
    return "+" * (number > 0) + figure(number)


def comparison_rows(
    old: Mapping[str, float], new: Mapping[str, float], differences: Mapping[str, Difference]
) -> Iterator[list[str]]:
    """Yield a table's rows: a metric, its two values, their difference, its interval, a verdict."""
    for name, (value, low, high) in differences.items():
        scores = (f"{x[name]:z.4f}" for x in (old, new))
        interval = f"{signed(low)} to {signed(high)}"
        yield [name, *scores, signed(value), interval, verdict(name, (value, low, high))]
