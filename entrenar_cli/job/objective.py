"""A recipe's `task` as an objective."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np

from engine.data.dataset import Dataset
from engine.data.encoding import Encoder
from engine.errors import InputError, suggestion
from engine.models.config import DecoderConfig
from engine.models.generation import Sampling
from engine.train import rewards
from engine.train.matching import extracted
from engine.train.objectives.base import Objective
from engine.train.objectives.dpo import Dpo
from engine.train.objectives.grpo import Grpo
from engine.train.objectives.orpo import Orpo
from engine.train.objectives.sft import Sft
from engine.train.objectives.simpo import Simpo
from entrenar_cli.job.regression import standardized_regression
from entrenar_cli.labelling import prediction
from entrenar_cli.recipe.schema import Recipe
from entrenar_cli.recipe.task import Task
from entrenar_cli.terminal import Terminal
from entrenar_cli.users_code import UsersFile


def make_objective(
    recipe: Recipe,
    config: DecoderConfig,
    datasets: Sequence[Dataset],
    encoder: Encoder,
    steps: int,
    terminal: Terminal,
) -> Objective:
    task, beta = recipe.task, recipe.task.beta or 0.0
    if labels := config.labels:
        if task.name == "regress" and task.standardize:
            return standardized_regression(recipe, labels, datasets[0], config.width, terminal)
        return prediction(labels, datasets, task.loss)
    match task.name:
        case "dpo":
            return Dpo(
                beta, np.unique(np.concatenate([x.distinct.rows["digest"] for x in datasets]))
            )
        case "orpo":
            return Orpo(beta)
        case "simpo":
            return Simpo(beta, task.gamma)
        case "grpo":
            return _grpo(recipe, datasets, encoder, steps, terminal)
    return Sft()


def _grpo(
    recipe: Recipe, datasets: Sequence[Dataset], encoder: Encoder, steps: int, terminal: Terminal
) -> Grpo:
    task, training, stops = recipe.task, recipe.training, encoder.stop_ids()
    if task.rewards_exact_match:
        _require_answers(recipe, datasets)
    if task.num_iterations == 1 and task.epsilon != Task().epsilon:
        terminal.warn(
            "task.epsilon has no effect, as nothing is clipped while task.num_iterations is 1"
        )
    return Grpo(
        rewards.Judge(list(_rewards(recipe, datasets[0], steps)), encoder, stops),
        Sampling(
            task.max_new_tokens, stops, task.temperature, training.seed, training.share_prefixes
        ),
        encoder.context,
        task.num_generations,
        task.beta or 0.0,
        task.epsilon,
        recipe.eval.limit,
        task.num_iterations,
    )


def _rewards(recipe: Recipe, train: Dataset, steps: int) -> Iterator[rewards.Reward]:
    open_file, names = cache(partial(UsersFile, key="task.rewards", subject="it")), []
    for reward in recipe.task.rewards:
        path, _, name = reward.name.rpartition(":")
        score: rewards.Scoring
        if path:
            file = open_file(Path(path))
            function = rewards.UsersFunction(file.function(name), steps)
            for field in sorted(function.fields_needed):
                if field == "prompt" or not any(field in x.note["columns"] for x in train.distinct):
                    known = [
                        *rewards.ARGUMENTS,
                        *train.distinct[0].note["columns"].keys() - {"prompt"},
                    ]
                    problem = (
                        f"{name} takes '{field}', which no row has; {suggestion(field, known)}"
                    )
                    raise InputError(problem, path)
            score = file.guarded(function)
        elif reward.pattern:
            score = rewards.each(partial(rewards.has_match, reward.pattern))
        elif name == "json":
            score = rewards.each(rewards.is_json)
        else:
            score = rewards.each(partial(rewards.matches_exactly, recipe.eval.extract))
        names.append(name)
        count = names.count(name)
        yield rewards.Reward(name if count == 1 else f"{name}_{count}", reward.weight, score)


def _require_answers(recipe: Recipe, datasets: Sequence[Dataset]) -> None:
    for row in (row for dataset in datasets for row in dataset.distinct):
        if not (row.note["answer"] or "").strip():
            advice = "give it a completion, perhaps with data.columns, or choose other task.rewards"
            problem = f"the reward exact_match needs an answer, and this row has none; {advice}"
            raise InputError(problem, row.file, row.line)
        if extracted(row.note["answer"], recipe.eval.extract) is None:
            raise InputError("eval.extract finds nothing in this row's answer", row.file, row.line)
