"""Independent streams of random numbers from a run's one seed."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    WEIGHTS = 0
    ORDER = 1
    DROPOUT = 2
    MERGE = 3
    SPLIT = 4
    SAMPLING = 5  # of answers
    SAMPLE = 6  # of a source's rows
    ROUNDING = 16


def stream(seed: int, purpose: Purpose, counter: int = 0) -> np.random.Generator:
    """`counter` is the epoch, step or tensor, so that a stream does not depend on earlier ones."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, counter)))
