"""The task of reinforcement learning from reward functions, by GRPO."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_serializer, model_validator

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.labels import Problem
from engine.errors import InputError, suggestion
from engine.events import warn
from engine.generation.sampling import SamplingParams
from engine.models.frozen import FrozenModel
from engine.models.runnable import peek_runnable
from engine.train import rewards
from engine.train.exact_match import checked_pattern, extracted
from engine.train.objectives.grpo import Grpo
from engine.train.reward_model import RewardModel
from entrenar.recipe.origins import Origins
from entrenar.recipe.sections import FUNCTION, Count, NonNegative, Section, Text, short_for
from entrenar.tasks.base import Task, TaskInputs
from entrenar.tasks.learning_rates import ALIGNMENT_RATES
from entrenar.user_code import UserModule

if TYPE_CHECKING:
    from entrenar.recipe.schema import Recipe

BUILT_IN = ("exact_match", "regex", "json")
FORMS = f"{', '.join(BUILT_IN)}, file.py:function or a reward model"


def _reward_name(name: str) -> str:
    if name.lower() in BUILT_IN:
        return name.lower()
    if ".py" in name and not re.search(FUNCTION, name):
        raise ValueError(f"should be {FORMS}")
    return name


class Reward(Section):
    """An item of task.rewards: a built-in reward, a function of the user's or a reward model."""

    name: Annotated[str, AfterValidator(_reward_name)]
    weight: float = 1.0
    pattern: Annotated[Text, AfterValidator(checked_pattern)] | None = None

    @model_validator(mode="after")
    def _pattern_for_regex(self) -> Self:
        if (self.name == "regex") != (self.pattern is not None):
            example = "{name: regex, pattern: ...}"
            raise ValueError(f"should have a pattern only as regex, which needs one: {example}")
        return self

    @property
    def is_function(self) -> bool:
        return bool(re.search(FUNCTION, self.name))

    @property
    def is_model(self) -> bool:
        return self.name not in BUILT_IN and not self.is_function

    @model_serializer
    def as_written(self) -> Any:
        return {key: value for key, value in self if value is not None}


Rewards = list[Annotated[Reward, short_for("name")]]


class GrpoTask(Task):
    """Group relative policy optimization, on answers that the model samples for each prompt."""

    name: Literal["grpo"] = "grpo"
    beta: NonNegative = 0.0
    num_generations: Annotated[int, Field(ge=2, le=4096)] = 8
    num_iterations: Count = 1
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    max_new_tokens: Count = 256
    epsilon: NonNegative = 0.2
    rewards: Rewards = Field(default=[Reward(name="exact_match")], min_length=1)

    dataset_kind = DatasetKind.PROMPTS
    metrics = ("reward",)
    step_metrics = ("reward",)
    scores_in_eval = True
    learning_rates = ALIGNMENT_RATES
    starter_keys: ClassVar = {
        "num_generations": (8, "answers that are sampled for each prompt"),
        "max_new_tokens": (256, "the longest of those"),
    }

    @property
    def examples_per_row(self) -> int:
        return self.num_generations

    @property
    def steps_per_batch(self) -> int:
        return self.num_iterations

    @property
    def uses_extract(self) -> bool:
        return any(reward.name == "exact_match" for reward in self.rewards)

    def check(self, recipe: Recipe, origins: Origins) -> None:
        if recipe.data.overlong == "truncate":
            raise origins.error("data.overlong", "a truncated prompt cannot be answered; use drop")
        if not any(reward.weight for reward in self.rewards):
            raise origins.error("task.rewards", "every reward has a weight of 0")
        for key, reward, _ in self.model_references():
            if "/" not in (name := reward.name):  # a folder has its whole path by now
                raise origins.error(key, f'{key} should be {FORMS}, not "{name}"')

    def code_references(self) -> Iterator[tuple[str, Section, str]]:
        rewards = enumerate(self.rewards)
        return ((f"task.rewards.{i}", x, "name") for i, x in rewards if x.is_function)

    def model_references(self) -> Iterator[tuple[str, Reward, str]]:
        rewards = enumerate(self.rewards)
        return ((f"task.rewards.{i}", x, "name") for i, x in rewards if x.is_model)

    def eval_asks_exact_match(self, recipe: Recipe) -> bool:
        """Whether `eval` calls for it. `eval.limit` does not, since validation uses that too."""
        is_set = recipe.eval.max_new_tokens != type(recipe.eval)().max_new_tokens
        return recipe.data.has_held_out and bool(is_set or recipe.eval.extract or self.uses_extract)

    def objective(self, inputs: TaskInputs) -> Grpo:
        recipe, tokenizer, stops = inputs.recipe, inputs.tokenizer, inputs.tokenizer.stop_ids()
        if self.uses_extract:
            _require_answers(recipe, inputs.datasets)
        if self.num_iterations == 1 and self.epsilon != GrpoTask().epsilon:
            warn("task.epsilon has no effect, as nothing is clipped while task.num_iterations is 1")
        seed, share_prefixes = recipe.training.seed, recipe.training.share_prefixes
        return Grpo(
            rewards.RewardScorer(list(_rewards(self, inputs)), tokenizer, stops),
            SamplingParams(self.max_new_tokens, stops, self.temperature, seed, share_prefixes),
            tokenizer.max_length,
            self.num_generations,
            self.beta,
            self.epsilon,
            recipe.eval.limit,
            self.num_iterations,
        )


def _rewards(task: GrpoTask, inputs: TaskInputs) -> Iterator[rewards.Reward]:
    """Load each reward function, and check that the rows have the fields that it takes."""
    recipe, train, steps = inputs.recipe, inputs.datasets[0], inputs.steps
    open_file, names = cache(partial(UserModule, key="task.rewards", subject="it")), []
    for reward in task.rewards:
        path, _, name = reward.name.rpartition(":")
        score: rewards.Scoring
        if reward.is_model:
            name = Path(reward.name).name
            score = _reward_model(reward.name, inputs, task.max_new_tokens)
        elif path:
            file = open_file(Path(path))
            function = rewards.UserFunction(file.function(name), steps)
            _require_fields(function, name, path, train)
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


def _reward_model(name: str, inputs: TaskInputs, new_tokens: int) -> RewardModel:
    source, recipe = peek_runnable(name), inputs.recipe
    if not (labels := source.config.labels) or labels.problem is not Problem.VALUE:
        raise InputError("this is no reward model, whose head gives one number", name)
    is_nf4 = source.adapter and source.adapter.trained_on_nf4
    model = FrozenModel(name, source, "nf4" if is_nf4 else "none")
    longest = max(int(dataset.examples.lengths.max()) for dataset in inputs.datasets)
    return RewardModel(model, recipe.precision.compute, longest + new_tokens)


def _require_fields(function: rewards.UserFunction, name: str, path: str, train: Dataset) -> None:
    for field in sorted(function.fields_needed):
        if field == "prompt" or not any(field in x.metadata["columns"] for x in train.distinct):
            known = [*rewards.ARGUMENTS, *train.distinct[0].metadata["columns"].keys() - {"prompt"}]
            problem = f"{name} takes '{field}', which no row has; {suggestion(field, known)}"
            raise InputError(problem, path)


def _require_answers(recipe: Recipe, datasets: Sequence[Dataset]) -> None:
    for row in (row for dataset in datasets for row in dataset.distinct):
        if not (row.metadata["answer"] or "").strip():
            advice = "give it a completion, perhaps with data.columns, or choose other task.rewards"
            problem = f"the reward exact_match needs an answer, and this row has none; {advice}"
            raise InputError(problem, row.file, row.line)
        if extracted(row.metadata["answer"], recipe.eval.extract) is None:
            raise InputError("eval.extract finds nothing in this row's answer", row.file, row.line)
