"""A sweep's sweep.json, which is saved after each run's round, and the ranking of its runs."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from engine.errors import InputError
from engine.formats.files import read_json, require_format, write_json
from engine.train.statistics import improvement
from entrenar.results import RunResult

FORMAT_VERSION = 1
LAST_CUT = 1 / 3  # of the steps, where halving chooses between the last two runs


class Trial(BaseModel):
    """One run of a sweep."""

    name: str  # of its folder
    settings: dict[str, Any]
    fingerprint: str  # of its recipe, its model and its data
    status: str = "pending"  # or as in a run's summary
    passed: bool = True  # its gates
    error: str | None = None
    steps: int = 0
    metrics: dict[str, float] = {}  # the latest, of the validation rows
    baseline: dict[str, float] = {}
    history: list[tuple[int, dict[str, float]]] = []  # its step and its metrics after each round

    def record(self, run: RunResult, metrics: Sequence[str], round_number: int) -> None:
        """Take in how its run has ended, at the end of a round or out of time before that."""
        summary = run.summary
        self.status, self.steps, self.passed = summary["status"], summary["steps"], run.passed
        if self.status != "out_of_time":
            self.metrics = {name: summary[name] for name in metrics if name in summary}
            self.baseline = summary.get("baseline", {})
            self.history[round_number:] = [(self.steps, self.metrics)]

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={spelt(value)}" for key, value in self.settings.items())


class SweepState(BaseModel):
    """The runs of a sweep, and how they are compared."""

    metric: str
    halving: bool
    trials: list[Trial]

    @classmethod
    def read(cls, path: Path) -> Self:
        require_format(content := read_json(path), FORMAT_VERSION, path)
        try:
            return cls.model_validate(content)
        except ValidationError:
            raise InputError("this is not the state of a sweep", path) from None

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **self.model_dump()})

    @property
    def shares(self) -> list[float]:
        """The share of its steps that a run has taken by the end of each round."""
        cuts = math.ceil(math.log2(len(self.trials))) if self.halving else 0
        return [*(LAST_CUT / 2**later for later in reversed(range(cuts))), 1]

    def entrants(self, round_number: int) -> list[Trial]:
        """Return the runs of a round, counted from 0: the better half of those in the one before.

        One that has failed since gives its place to the next.
        """
        alive = [x for x in self.trials if x.status != "failed" and len(x.history) >= round_number]
        if not round_number:
            return alive
        return self.ranked(alive, round_number - 1)[: math.ceil(len(self.trials) / 2**round_number)]

    def ranked(self, trials: Sequence[Trial], round_number: int = -1) -> list[Trial]:
        """Return runs from the best, by their scores after a round. Their losses break a tie."""

        def badness(trial: Trial) -> tuple[float, float]:
            _, scores = trial.history[round_number]
            return -improvement(self.metric, scores[self.metric]), scores.get("eval_loss", 0)

        return sorted(trials, key=badness)

    @property
    def baseline(self) -> dict[str, float]:
        """The starting model's metrics, if they are the same for all the runs that have them."""
        first, *others = [trial.baseline for trial in self.trials if trial.baseline] or [{}]
        return first if all(first == other for other in others) else {}

    @property
    def best(self) -> Trial | None:
        """The best of the runs that are complete, and that have passed their gates if any has."""
        complete = self.ranked([x for x in self.trials if x.status == "completed"])
        return max(complete, key=lambda trial: trial.passed, default=None)


def spelt(value: Any) -> str:
    """Return a setting's value as it would be written after --try."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
