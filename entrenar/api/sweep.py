"""`entrenar.sweep`: training a recipe with each combination of some settings."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import RunError
from engine.events import Listener, info, warn
from engine.train.rewards import RewardError
from entrenar.api.call import StrPath, api_call, releases_memory
from entrenar.api.train import train_loaded
from entrenar.evaluation.answer_metrics import MetricError
from entrenar.recipe.loading import LoadedRecipe, Overrides, RecipeSource, as_overrides, load_recipe
from entrenar.results import Result, RunResult
from entrenar.run.existing import Existing, what_to_do
from entrenar.run.folder import RunFolder
from entrenar.sweeps import planning
from entrenar.sweeps.folder import STATE, opened
from entrenar.sweeps.report import report
from entrenar.sweeps.state import SweepState, Trial


def sweep(
    recipe: RecipeSource,
    values: Mapping[str, Sequence[Any]],
    output: StrPath | None = None,
    *,
    metric: str | None = None,
    halving: bool = False,
    overrides: Overrides = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    on_event: Listener | None = None,
    progress: bool = False,
) -> Result:
    """Train a run for each combination of `values`, such as {"optimizer.lr": [1e-4, 1e-3]}.

    They are ranked by a validation `metric`, by default the recipe's `best_metric`. With `halving`,
    the worse half of the runs is stopped early, and so on until one is left.
    """
    started = time.monotonic()
    with api_call(on_event, progress):
        existing, common = what_to_do(resume, overwrite), as_overrides(overrides)
        settings = planning.combinations(values, [override.key for override in common])
        recipes = [load_recipe(recipe, [*common, *own], device=device) for own in settings]
        folder = Path(output or f"{RunFolder.of(recipes[0]).path}-sweep").expanduser().resolve()
        metric = metric or recipes[0].recipe.best_metric
        for number, own in enumerate(settings):
            place = folder / planning.folder_name(number + 1, own)
            recipes[number] = planning.recipe_of_run(recipes[number], place, metric)
        trials = planning.checked_trials(settings, recipes, metric)
        new = SweepState(metric=metric, halving=halving, trials=trials)
        with opened(folder, new, existing) as state:
            return Sweep(state, recipes, folder, started).execute()


@dataclass
class Sweep:
    """A sweep's runs, which are trained in turn in this process, and so share its caches."""

    state: SweepState
    recipes: Sequence[LoadedRecipe]  # of each of the state's trials
    folder: Path
    started: float

    def execute(self) -> Result:
        state = self.state
        for trial, round_number in self._work():
            self._advance(trial, round_number)
            state.write(self.folder / STATE)
            if trial.status == "out_of_time":
                return report(state, self.folder, "training.max_time ran out; ‹resume› goes on")
        failure = None if state.best and state.best.passed else "no complete run passed its gates"
        result = report(state, self.folder, failure)
        if state.best is None:
            cause = next(trial.error for trial in state.trials if trial.error)
            raise RunError(f"every run failed, the first because {cause}", self.folder)
        return result

    def _work(self) -> Iterator[tuple[Trial, int]]:
        """Yield each run with a round that it is to reach the end of.

        Complete ones come first, since a resumed sweep may have other gates and exports.
        """
        state = self.state
        complete = [x for x in state.trials if x.status == "completed" and x.history]
        yield from ((trial, len(trial.history) - 1) for trial in complete)
        for number in range(len(state.shares)):
            while waiting := [x for x in state.entrants(number) if len(x.history) <= number]:
                yield waiting[0], number

    def _advance(self, trial: Trial, round_number: int) -> None:
        state, number = self.state, self.state.trials.index(trial)
        share, recipe = state.shares[round_number], self.recipes[number]
        part = f", to {share:.0%} of its steps" * (share < 1)
        info(f"run    {number + 1} of {len(state.trials)}: {trial.label}{part}")
        existing: Existing = "overwrite" if trial.status == "pending" else "if_changed"
        if trial.status == "stopped":
            existing = "resume"
        elif trial.status == "pending":
            trial.status = "interrupted"  # until it has ended otherwise
            state.write(self.folder / STATE)
        try:
            run = self._train(recipe, existing, share)
        except RunError as error:
            # A full disk, or a fault in the user's code, would fail the other runs too.
            if isinstance(error, MetricError | RewardError) or isinstance(error.__cause__, OSError):
                raise
            trial.status, trial.passed, trial.error = "failed", False, error.message
            warn(f"the run with {trial.label} failed: {error.message}")
        else:
            trial.record(run, recipe.recipe.validation_metrics, round_number)

    @releases_memory
    def _train(self, recipe: LoadedRecipe, existing: Existing, share: float) -> RunResult:
        with api_call(None, False) as warnings:
            return train_loaded(recipe, existing, warnings, self.started, share)
