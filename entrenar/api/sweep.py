"""`entrenar.sweep`: training a recipe with each combination of some settings."""

import hashlib
import json
import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from engine.errors import InputError, RunError
from engine.events import Listener, info, silenced, warn
from engine.formats.files import require_writable_folder
from entrenar.api.call import StrPath, api_call, releases_memory
from entrenar.api.train import train_loaded
from entrenar.job.job import Job
from entrenar.metrics import BUILT_IN_METRICS
from entrenar.recipe.evaluation import Metric
from entrenar.recipe.loading import (
    LoadedRecipe,
    Overrides,
    RecipeSource,
    as_document,
    as_overrides,
    flattened,
    load_recipe,
)
from entrenar.recipe.origins import Override
from entrenar.recipe.python_values import as_yaml_value
from entrenar.results import Result
from entrenar.run import resuming
from entrenar.run.existing import Existing, what_to_do
from entrenar.run.folder import RunFolder
from entrenar.sweeps.report import PAGE, report
from entrenar.sweeps.state import SweepState, Trial, spelt
from entrenar.text import counted

STATE, MOST_RUNS, LONGEST_NAME = "sweep.json", 1024, 80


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
        combinations = _combinations(values, common)
        recipes = [load_recipe(recipe, [*common, *own], device=device) for own in combinations]
        folder = _folder(output, recipes[0])
        metric = _ranking_metric(metric, recipes)
        state = SweepState(
            metric=metric, halving=halving, trials=_trials(combinations, recipes, folder)
        )
        with _locked(folder, existing):
            if resume and (folder / STATE).exists():
                state = _resumed(state, folder)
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
        state.write(self.folder / STATE)
        for number, share in enumerate(state.shares):
            while trial := self._next(number):
                self._train(trial, share)
                state.write(self.folder / STATE)
                if trial.status == "out_of_time":
                    return self._result("training.max_time ran out; ‹resume› goes on from there")
        if state.best is None:
            cause = next(trial.error for trial in state.trials if trial.error)
            report(state, self.folder)
            raise RunError(f"every run failed, the first because {cause}", self.folder)
        return self._result(None if state.best.passed else "no run has passed its gates")

    def _next(self, round_number: int) -> Trial | None:
        """Return a run that has yet to reach the end of a round that it is in."""
        entrants = (x for x in self.state.entrants(round_number) if x.status != "failed")
        return next((x for x in entrants if len(x.history) <= round_number), None)

    @releases_memory
    def _train(self, trial: Trial, share: float) -> None:
        state, number = self.state, self.state.trials.index(trial)
        if trial.status != "completed":  # as it is early, if early stopping has ended it
            part = f", to {share:.0%} of its steps" * (share < 1)
            info(f"run    {number + 1} of {len(state.trials)}: {trial.label}{part}")
            existing: Existing = "resume" if trial.history else "overwrite"
            if trial.status in ("interrupted", "out_of_time"):  # an older run may still be there
                existing = "if_changed"
            trial.status = "interrupted"
            state.write(self.folder / STATE)
            try:
                with api_call(None, False) as warnings:
                    run = train_loaded(
                        self.recipes[number], existing, warnings, self.started, share
                    )
            except RunError as error:
                if isinstance(
                    error.__cause__, OSError
                ):  # such as a full disk, which fails them all
                    raise
                trial.status, trial.passed, trial.error = "failed", False, error.message
                return warn(f"the run with {trial.label} failed: {error.message}")
            summary, names = run.summary, self.recipes[number].recipe.validation_metrics
            trial.status, trial.steps = summary["status"], summary["steps"]
            if trial.status == "out_of_time":
                return None
            trial.passed, trial.metrics = run.passed, {x: summary[x] for x in names if x in summary}
            state.baseline = summary.get("baseline", state.baseline)
        trial.history.append((trial.steps, trial.metrics[state.metric]))
        return None

    def _result(self, failure: str | None) -> Result:
        result = report(self.state, self.folder)
        return Result(result, result.text, failure)


def _combinations(
    values: Mapping[str, Sequence[Any]], common: Sequence[Override]
) -> list[list[Override]]:
    """Return the overrides of each run."""
    if not isinstance(values, Mapping) or not values:
        raise InputError("give values to try, as in optimizer.lr=1e-4,1e-3")
    choices = []
    for key, tried in values.items():
        if key == "output" or key in (override.key for override in common):
            raise InputError(
                f"{key} cannot be tried, as it is the same for all runs or is the sweep's"
            )
        if isinstance(tried, str | Mapping) or not hasattr(tried, "__len__") or not len(tried):
            raise InputError(f"the values to try for {key} must be a list of one or more")
        own = [as_yaml_value(value, key) for value in tried]
        if len(set(map(spelt, own))) < len(own):
            raise InputError(f"the values to try for {key} have one twice")
        choices.append([Override(key, value, f"trying {key}={spelt(value)}") for value in own])
    if (count := math.prod(map(len, choices))) > MOST_RUNS:
        raise InputError(f"these values make {count:,} runs, and the most is {MOST_RUNS:,}")
    return list(map(list, product(*choices)))


def _folder(output: StrPath | None, loaded: LoadedRecipe) -> Path:
    """Return the sweep's folder, which is by default beside that of the recipe's own run."""
    return Path(output or f"{RunFolder.of(loaded).path}-sweep").expanduser().resolve()


def _ranking_metric(asked: str | None, recipes: Sequence[LoadedRecipe]) -> str:
    """Return the metric that ranks the runs, and have each run measure it as it trains."""
    metric = asked or recipes[0].recipe.best_metric
    for recipe, origins in recipes:
        if recipe.data.val is None:
            raise origins.error("data", "a sweep needs data.val, to compare its runs on")
        if metric not in (known := recipe.validation_metrics):
            raise InputError(f"‹metric› must be one of {', '.join(known)}, not '{metric}'")
        if metric in BUILT_IN_METRICS and metric not in (x.name for x in recipe.eval.metrics):
            references = dict.fromkeys([*recipe.answer_metrics, metric])
            recipe.eval.metrics = [Metric(reference=reference) for reference in references]
    return metric


def _trials(
    combinations: Sequence[Sequence[Override]], recipes: Sequence[LoadedRecipe], folder: Path
) -> list[Trial]:
    """Give each recipe its folder, and check them all against their data before any is trained."""
    trials, held_out = [], set()
    for number, (overrides, loaded) in enumerate(zip(combinations, recipes, strict=True), 1):
        words = ",".join(f"{key.rpartition('.')[2]}={spelt(value)}" for key, value, _ in overrides)
        name = re.sub(r"[^\w=,.+-]+", "_", f"{number}-{words}", flags=re.ASCII)[:LONGEST_NAME]
        loaded.recipe.output = str(folder / name)
        with silenced():
            job = Job.prepare(loaded)
        keys = flattened(as_document(loaded.recipe, folder)).items()
        parts = [
            {k: x for k, x in keys if not resuming.is_exempt(k, *resuming.FREE)},
            resuming.fingerprints(job),
        ]
        fingerprint = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
        settings = {key: value for key, value, _ in overrides}
        trials.append(Trial(name=name, settings=settings, fingerprint=fingerprint))
        held_out.add((job.datasets["val"].fingerprint, repr(job.recipe.task)))
    if len(held_out) > 1:
        differ = "the runs differ in their validation tokens or in their task's keys"
        warn(f"{differ}, so a loss or a reward does not rank them fairly; see ‹metric›")
    info(f"sweep  {counted(len(trials), 'run')}")
    return trials


@contextmanager
def _locked(folder: Path, existing: Existing) -> Iterator[None]:
    """Make a sweep's folder and keep others out of it, unless the sweep would destroy files."""
    require_writable_folder(folder)
    if (folder / STATE).exists() and existing == "refuse":
        advice = "pass ‹resume› or ‹overwrite›, or choose another ‹output›"
        raise InputError(f"a sweep is already here; {advice}", folder)
    if (folder / STATE).exists():
        SweepState.read(folder / STATE)
    elif other := next(
        (x for x in folder.glob("[!.]*") if x.name == PAGE or RunFolder(x).is_run), None
    ):
        raise InputError(
            "a sweep could replace this, which no sweep wrote; choose another ‹output›", other
        )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise InputError("another sweep or run is writing to this folder", folder) from None
    with lock:
        yield


def _resumed(new: SweepState, folder: Path) -> SweepState:
    """Return the saved state of the same sweep."""
    old = SweepState.read(folder / STATE)
    was, now = (
        [x.metric, x.halving, [(y.name, y.fingerprint) for y in x.trials]] for x in (old, new)
    )
    if was != now:
        problem = "this sweep had other values, options, data or another recipe or model"
        raise InputError(f"cannot resume, as {problem}. {resuming.ADVICE}", folder)
    return old
