"""The tasks that learn from a chosen and a rejected answer."""

from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from engine.data.formats.row_formats import DatasetKind
from engine.train.objectives.dpo import Dpo
from engine.train.objectives.orpo import Orpo
from engine.train.objectives.simpo import Simpo
from entrenar.recipe.origins import Origins
from entrenar.recipe.sections import NonNegative
from entrenar.tasks.base import Task, TaskInputs
from entrenar.tasks.learning_rates import ALIGNMENT_RATES, SUPERVISED_RATES

if TYPE_CHECKING:
    from entrenar.recipe.schema import Recipe


class PreferenceTask(Task):
    """Training on pairs, where `beta` scales an answer's log-probability into its reward."""

    beta: NonNegative = 0.1

    dataset_kind = DatasetKind.PAIRS
    metrics = ("eval_loss", "reward_accuracy", "reward_margin")
    step_metrics = ("reward_accuracy", "reward_margin")
    learning_rates = ALIGNMENT_RATES

    def check(self, recipe: "Recipe", origins: Origins) -> None:
        if not self.beta:
            message = "task.beta must be above 0, or no preference is learnt"
            raise origins.error("task.beta", message)
        if recipe.data.train_on == "all":
            message = f"{self.name} compares answers, so data.train_on cannot be all"
            raise origins.error("data.train_on", message)


class DpoTask(PreferenceTask):
    """Direct preference optimization, with the starting model as the reference."""

    name: Literal["dpo"] = "dpo"

    starter_keys: ClassVar = {"beta": (0.1, "a higher one stays closer to the starting model")}

    def objective(self, inputs: TaskInputs) -> Dpo:
        in_training = inputs.datasets[: 2 if inputs.recipe.data.val else 1]
        digests = [dataset.distinct.rows["digest"] for dataset in in_training]
        return Dpo(self.beta, np.unique(np.concatenate(digests)))


class OrpoTask(PreferenceTask):
    """Odds ratio preference optimization, which needs no reference."""

    name: Literal["orpo"] = "orpo"

    learning_rates = SUPERVISED_RATES  # most of its loss is SFT's
    starter_keys: ClassVar = {"beta": (0.1, "the weight of the odds ratio beside the SFT loss")}

    def objective(self, inputs: TaskInputs) -> Orpo:
        return Orpo(self.beta)


class SimpoTask(PreferenceTask):
    """Simple preference optimization, where `gamma` is the margin between the rewards."""

    name: Literal["simpo"] = "simpo"
    gamma: NonNegative = 0.5

    starter_keys: ClassVar = {
        "beta": (2.0, "scales the mean log-probability into a reward"),
        "gamma": (0.5, "the margin by which the chosen answer's reward is to lead"),
    }

    def objective(self, inputs: TaskInputs) -> Simpo:
        return Simpo(self.beta, self.gamma)
