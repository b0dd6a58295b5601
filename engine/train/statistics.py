"""Metrics as statistics of rows, and the paired bootstrap of the difference between two models."""

from collections.abc import Callable, Collection, Hashable, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from engine.graph.dtypes import HostArray
from engine.seeds import Purpose, make_rng

CONFIDENCE, RESAMPLES = 0.95, 2000
NEGLIGIBLE = 1e-20
LOWER_IS_BETTER = ("eval_loss", "loss", "perplexity", "mae")


class Statistic(NamedTuple):
    """A metric of some rows, as a function of how many times each row is counted."""

    rows: int
    of: Callable[[HostArray], float]

    @property
    def value(self) -> float:
        return self.of(np.ones(self.rows))


class Difference(NamedTuple):
    """One model's metric minus another's, with its confidence interval."""

    value: float
    low: float
    high: float


def improvement(metric: str, difference: float) -> float:
    """Return a difference in a metric with the sign that is positive for the better."""
    return -difference if metric in LOWER_IS_BETTER else difference


def mean(values: Sequence[float], weights: Sequence[float] | None = None) -> Statistic:
    """Return the weighted mean of a value for each row. It is 0 if no row has any weight."""
    sizes = np.ones(len(values)) if weights is None else np.array(weights, np.float64)
    terms = np.where(sizes > 0, values, 0) * sizes
    return Statistic(len(values), lambda counts: float(counts @ terms / (counts @ sizes or 1)))


def macro_f1(
    true: Sequence[Collection[Hashable]], predicted: Sequence[Collection[Hashable]]
) -> Statistic:
    """Return the mean F1 of the classes that are true or predicted in at least one row."""
    ids: dict[Hashable, int] = {}
    entries = [
        (row, ids.setdefault(name, len(ids)), name in expected and name in found)
        for row, (expected, found) in enumerate(zip(true, predicted, strict=True))
        for name in (*expected, *found)
    ]
    rows, classes, are_right = np.array(entries, int).reshape(-1, 3).T

    def of(counts: HostArray) -> float:
        totals = np.bincount(classes, counts[rows])
        right = np.bincount(classes, counts[rows] * are_right)
        return float(np.mean(right[totals > 0] / totals[totals > 0])) if totals.any() else 1.0

    return Statistic(len(true), of)


def matthews(true: Sequence[Sequence[Any]], predicted: Sequence[Sequence[Any]]) -> Statistic:
    """Return the Matthews correlation of decisions, of which every row has the same number."""
    ids = np.unique([true, predicted], return_inverse=True)[1].reshape(2, -1)
    classes = int(ids.max()) + 1

    def of(counts: HostArray) -> float:
        weights = np.repeat(counts, len(true[0])) / (counts.sum() * len(true[0]))
        expected, found = (np.bincount(x, weights, classes) for x in ids)
        covariance = weights @ (ids[0] == ids[1]) - expected @ found
        return _ratio(
            covariance, float((1 - expected @ expected) * (1 - found @ found)), floor=1e-14
        )

    return Statistic(len(true), of)


def pearson(a: Sequence[float], b: Sequence[float]) -> Statistic:
    """Return Pearson's correlation. It is 0 if either side is constant."""
    columns = _columns(a, b)
    return Statistic(len(a), lambda counts: _correlation(columns, counts))


def spearman(a: Sequence[float], b: Sequence[float]) -> Statistic:
    """Return Pearson's correlation of the ranks, in which equal values share their mean rank."""
    places = [np.unique(values, return_inverse=True)[1] for values in _columns(a, b)]

    def of(counts: HostArray) -> float:
        ties = (np.bincount(place, counts) for place in places)
        ranks = [(np.cumsum(x) - x / 2)[place] for x, place in zip(ties, places, strict=True)]
        return _correlation(np.array(ranks), counts)

    return Statistic(len(a), of)


def _columns(a: Sequence[float], b: Sequence[float]) -> HostArray:
    """Return both sides. Outputs of a head that has not moved from zero have no order."""
    columns = np.array([a, b], np.float64)
    return np.where(abs(columns) < NEGLIGIBLE, 0, columns)


def _correlation(columns: HostArray, counts: HostArray) -> float:
    shifted = columns - columns[:, [counts.argmax()]]  # so that a constant is exactly 0
    centered = shifted - (shifted @ counts / counts.sum())[:, None]
    products = centered * counts @ centered.T
    return _ratio(products[0, 1], products[0, 0] * products[1, 1], floor=0)


def _ratio(covariance: float, variances: float, floor: float) -> float:
    return float(covariance / variances**0.5) if variances > floor else 0.0


def paired_difference(new: Statistic, old: Statistic) -> Difference:
    """Return `new` minus `old`, with a bootstrap interval that draws the same rows for both.

    The percentiles are those of Hesterberg's expanded interval, as the plain ones give too narrow
    an interval for few rows.
    """
    rows, rng = new.rows, make_rng(0, Purpose.BOOTSTRAP)
    draws = (np.bincount(rng.integers(rows, size=rows), minlength=rows) for _ in range(RESAMPLES))
    differences = [new.of(counts) - old.of(counts) for counts in draws]
    low, high = np.quantile(differences, [tail := _expanded_tail(rows), 1 - tail]).tolist()
    return Difference(new.value - old.value, low, high)


def _expanded_tail(rows: int) -> float:
    """Return the normal tail beyond Student's quantile, scaled for the bootstrap's low variance."""
    z, degrees = NormalDist().inv_cdf((1 + CONFIDENCE) / 2), max(rows - 1, 1)
    student = z + (z**3 + z) / (4 * degrees)  # the first term of its Cornish-Fisher expansion
    return NormalDist().cdf(-student * (rows / degrees) ** 0.5)
