"""Metrics as statistics of rows, and the coverage of their bootstrap intervals."""

import numpy as np
import pytest

from engine.train import statistics
from engine.train.statistics import macro_f1, matthews, mean, paired_difference, pearson, spearman
from tests.benchmarks import coverage

sklearn = pytest.importorskip("sklearn.metrics")  # which the GPU host lacks
stats = pytest.importorskip("scipy.stats")


def test_counting_a_row_twice_is_having_it_twice():
    random = np.random.default_rng(0)
    true, found, counts = random.integers(7, size=(3, 40))
    counts[(true == 3) | (found == 3)] = 0  # a class that this resample lacks
    repeated, decisions = np.repeat([true, found], counts, axis=1), (true[:, None], found[:, None])
    for statistic, expected in [
        (macro_f1(*decisions), sklearn.f1_score(*repeated, average="macro")),
        (matthews(*decisions), sklearn.matthews_corrcoef(*repeated)),
        (pearson(true, found), stats.pearsonr(*repeated).statistic),
        (spearman(true, found), stats.spearmanr(*repeated).statistic),
    ]:
        assert statistic.of(counts) == pytest.approx(expected)
    assert mean(true, found).of(counts) == pytest.approx(np.average(true, weights=found * counts))


def test_an_interval_is_that_of_the_paired_t_test_on_normal_scores():
    random = np.random.default_rng(0)
    old = 10 * random.standard_normal(30)  # far wider than the difference, unless rows are paired
    new = old + random.normal(0.3, 1, 30)
    value, *interval = paired_difference(mean(new), mean(old))
    assert value == pytest.approx(np.mean(new - old))
    assert interval == pytest.approx(stats.ttest_rel(new, old).confidence_interval(), abs=0.02)
    assert paired_difference(mean(old), mean(old)) == (0, 0, 0)


@pytest.mark.slow
def test_the_intervals_cover_the_truth(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 300)
    assert 0.93 <= coverage.share_covered(coverage.exact_match, rows=100, trials=500) <= 0.97
