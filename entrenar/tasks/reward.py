"""The task of training a reward model on preference pairs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.labels import Labels, Problem
from engine.train.objectives.reward import BradleyTerry
from entrenar.recipe.origins import Origins
from entrenar.recipe.sections import NonNegative
from entrenar.tasks.base import Task, TaskInputs
from entrenar.tasks.learning_rates import HEAD_RATES

if TYPE_CHECKING:
    from entrenar.recipe.schema import Recipe


class RewardTask(Task):
    """Training a head with one output to score a chosen answer above a rejected one."""

    name: Literal["reward"] = "reward"
    center: NonNegative = 0.0

    dataset_kind = DatasetKind.SCORED_PAIRS
    metrics = ("eval_loss", "reward_accuracy", "reward_margin")
    step_metrics = ("reward_accuracy", "reward_margin")
    scores_in_eval = True
    learning_rates = HEAD_RATES
    enough_steps = 200
    starter_keys: ClassVar = {"center": (0, "such as 0.01, to keep the rewards around 0")}

    def check(self, recipe: "Recipe", origins: Origins) -> None:
        if recipe.data.overlong == "truncate":
            message = "a truncated answer would be scored as if it were whole; use drop"
            raise origins.error("data.overlong", message)
        if recipe.eval.metrics:
            raise origins.error("eval.metrics", "eval.metrics scores answers, and this gives none")

    def head_labels(self, datasets: Sequence[Dataset], inherited: Labels | None) -> Labels:
        return Labels.numbered(Problem.VALUE, 1)

    def objective(self, inputs: TaskInputs) -> BradleyTerry:
        return BradleyTerry(self.center)
