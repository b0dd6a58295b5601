"""How often the 95% interval of a difference between two simulated models holds the true one.

python -m tests.benchmarks.coverage [--trials N]
"""

import argparse

import numpy as np

from engine.train.statistics import macro_f1, mean, paired_difference

POPULATION = 200_000


def exact_match(random, rows):
    """Two models that find the same rows hard."""
    ease = random.standard_normal(rows)
    return [mean(ease + random.standard_normal(rows) > bar) for bar in (0.2, 0.6)]


def loss(random, rows):
    """Skewed losses, on rows of uneven length."""
    tokens, old = random.integers(5, 60, rows), random.lognormal(0, 0.6, rows)
    return mean(old * random.lognormal(-0.2, 0.3, rows), tokens), mean(old, tokens)


def f1(random, rows):
    """Five classes of uneven size."""
    true, ease = random.choice(5, rows, p=[0.35, 0.25, 0.2, 0.1, 0.1]), random.random(rows)
    guesses = (np.where(ease < x, true, random.integers(5, size=rows)) for x in (0.7, 0.6))
    return [macro_f1(true[:, None].tolist(), found[:, None].tolist()) for found in guesses]


def share_covered(models, rows, trials):
    random = np.random.default_rng(0)
    new, old = models(random, POPULATION)
    truth = new.value - old.value
    intervals = (paired_difference(*models(random, rows)) for _ in range(trials))
    return sum(low <= truth <= high for _, low, high in intervals) / trials


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    for simulation in (exact_match, loss, f1):
        shares = (f"{n} rows {share_covered(simulation, n, trials):.1%}" for n in (40, 200))
        print(f"{simulation.__name__}: {', '.join(shares)}", flush=True)
