"""A sweep's runs: their settings, recipes and folders, all checked before any is trained."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.events import silenced, warn
from entrenar.job.job import Job
from entrenar.metrics import BUILT_IN_METRICS
from entrenar.recipe.evaluation import Metric
from entrenar.recipe.loading import LoadedRecipe, as_document, flattened
from entrenar.recipe.origins import Override
from entrenar.recipe.python_values import as_yaml_value
from entrenar.run import resuming
from entrenar.sweeps.state import Trial, spelt

MOST_RUNS, LONGEST_NAME = 1024, 80
ON_THEIR_OWN_SCALE = ("eval_loss", "reward", "reward_margin")  # that of the tokens and of the task


def combinations(values: Mapping[str, Sequence[Any]], fixed: Sequence[str]) -> list[list[Override]]:
    """Return the overrides of each run. The `fixed` keys are the same for all."""
    if not isinstance(values, Mapping) or not values:
        raise InputError("give values to try, as in optimizer.lr=1e-4,1e-3")
    choices = []
    for key, tried in values.items():
        if key in ("output", *fixed):
            raise InputError(f"{key} cannot be tried, as it is set for the whole sweep")
        if isinstance(tried, str | Mapping) or not hasattr(tried, "__len__") or not len(tried):
            raise InputError(f"the values to try for {key} must be a list of one or more")
        own = [as_yaml_value(value, key) for value in tried]
        if len(set(map(spelt, own))) < len(own):
            raise InputError(f"the values to try for {key} have one twice")
        choices.append([Override(key, value, f"trying {key}={spelt(value)}") for value in own])
    if (count := math.prod(map(len, choices))) > MOST_RUNS:
        raise InputError(f"these values make {count:,} runs, and the most is {MOST_RUNS:,}")
    return list(map(list, product(*choices)))


def folder_name(number: int, overrides: Sequence[Override]) -> str:
    words = ",".join(f"{key.rpartition('.')[2]}={spelt(value)}" for key, value, _ in overrides)
    return re.sub(r"[^\w=,.+-]+", "_", f"{number}-{words}", flags=re.ASCII)[:LONGEST_NAME]


def recipe_of_run(loaded: LoadedRecipe, output: Path, metric: str) -> LoadedRecipe:
    """Return a recipe that trains into `output`, and measures `metric` at every evaluation."""
    recipe, origins = loaded.recipe.model_copy(deep=True), loaded.origins
    if recipe.data.val is None:
        raise origins.error("data", "a sweep needs data.val, to compare its runs on")
    if metric not in (known := recipe.validation_metrics):
        raise InputError(f"‹metric› must be one of {', '.join(known)}, not '{metric}'")
    if metric in BUILT_IN_METRICS:
        references = dict.fromkeys([*recipe.answer_metrics, metric])
        recipe.eval.metrics = [Metric(reference=reference) for reference in references]
    recipe.output = str(output)
    return LoadedRecipe(recipe, origins)


def checked_trials(
    settings: Sequence[Sequence[Override]], recipes: Sequence[LoadedRecipe], metric: str
) -> list[Trial]:
    """Return the runs, after checking each recipe against its model and its data."""
    trials, scales, rows = [], set(), set()
    for overrides, loaded in zip(settings, recipes, strict=True):
        with silenced():
            job = Job.prepare(loaded)
        output, val = Path(str(loaded.recipe.output)), job.datasets["val"]
        values, digest = {key: value for key, value, _ in overrides}, _fingerprint(job, output)
        trials.append(Trial(name=output.name, settings=values, fingerprint=digest))
        scales.add((val.fingerprint, repr(job.recipe.task)))
        rows.add((val.sha256, val.distinct.rows["number"].tobytes(), job.recipe.eval.limit))
    if len(rows) > 1:
        warn(f"the runs are validated on different rows, so {metric} does not rank them fairly")
    elif len(scales) > 1 and metric in ON_THEIR_OWN_SCALE:
        differ = "the runs differ in their validation tokens or in their task's keys"
        warn(f"{differ}, so {metric} does not rank them fairly; see ‹metric›")
    return trials


def _fingerprint(job: Job, output: Path) -> str:
    """Return a digest of all that a run's validation scores depend on."""
    keys = flattened(as_document(job.recipe, output)).items()
    binding = {key: x for key, x in keys if not resuming.is_exempt(key, *resuming.FREE)}
    inputs = {name: x for name, x in resuming.fingerprints(job).items() if name != "test"}
    return hashlib.sha256(json.dumps([binding, inputs], sort_keys=True).encode()).hexdigest()
