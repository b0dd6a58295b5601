"""Independent streams of random numbers from a run's one seed."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The use of a random stream. The values enter the seeds, so they must never change."""

    WEIGHTS = 0
    ORDER = 1
    DROPOUT = 2
    MERGE = 3
    SPLIT = 4
    SAMPLING = 5  # of generated answers
    SAMPLE = 6  # of a subset of a data source's rows
    BOOTSTRAP = 7
    ROUNDING = 16


def make_rng(seed: int, purpose: Purpose, counter: int = 0) -> np.random.Generator:
    """Return an independent generator for a purpose and `counter`: an epoch, step or tensor."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, counter)))
