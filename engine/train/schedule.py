"""Learning-rate schedules, equal to those of transformers."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Schedule:
    kind: Literal["cosine", "linear", "constant"]
    peak: float
    steps: int
    warmup: int

    def rate(self, step: int) -> float:
        """For a step counted from 1. A warm-up starts from zero."""
        done = step - 1
        if done < self.warmup:
            return self.peak * done / self.warmup
        progress = (done - self.warmup) / (self.steps - self.warmup)
        shares = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1,
        }
        return self.peak * shares[self.kind]
