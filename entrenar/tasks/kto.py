"""The task of learning from answers that are voted good or bad, by KTO."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, Literal

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.errors import InputError
from engine.events import info, warn
from engine.train.objectives.kto import Kto
from entrenar.metrics import BUILT_IN_METRICS
from entrenar.recipe.origins import Origins
from entrenar.recipe.sections import Positive
from entrenar.tasks.base import Task, TaskInputs
from entrenar.tasks.learning_rates import ALIGNMENT_RATES

if TYPE_CHECKING:
    from entrenar.recipe.schema import Recipe

MOST_IMBALANCE = 4 / 3  # of the two classes' total weights, as KTO's authors advise


class KtoTask(Task):
    """Kahneman-Tversky optimization, with the starting model as the reference."""

    name: Literal["kto"] = "kto"
    beta: Positive = 0.1
    desirable_weight: Positive = 1.0
    undesirable_weight: Positive = 1.0

    dataset_kind = DatasetKind.VOTES
    metrics = ("eval_loss", "reward_margin")
    step_metrics = ("reward_margin",)
    scores_in_eval = True
    learning_rates = ALIGNMENT_RATES
    starter_keys: ClassVar = {"beta": (0.1, "a higher one stays closer to the starting model")}

    def check(self, recipe: "Recipe", origins: Origins) -> None:
        if recipe.training.batch_size < 2:
            message = "kto gives each prompt another row's answer, so a step needs two rows"
            raise origins.error("training.batch_size", message)
        if recipe.data.train_on == "all":
            raise origins.error(
                "data.train_on", "a vote is on an answer, so train_on cannot be all"
            )
        for metric, key in recipe.answer_metrics.items():
            with origins.blaming(key):
                refuse_metrics_of_answers([metric])

    def objective(self, inputs: TaskInputs) -> Kto:
        if inputs.steps:
            self._report_balance(inputs.datasets[0])
        max_length = min(inputs.recipe.data.max_length, inputs.tokenizer.max_length)
        return Kto(self.beta, self.desirable_weight, self.undesirable_weight, max_length)

    def _report_balance(self, train: Dataset) -> None:
        good, bad = count_votes(train)
        info(f"votes  {good:,} good and {bad:,} bad")
        if not good or not bad:
            warn(f"every vote is {'good' if good else 'bad'}; KTO works best with some of each")
        elif is_uneven(good * self.desirable_weight, bad * self.undesirable_weight):
            weights = " and ".join(f"task.{k}: {x:g}" for k, x in balancing(good, bad).items())
            warn(f"the good and the bad votes weigh unevenly; {weights} would balance them")


def refuse_metrics_of_answers(names: Iterable[str]) -> None:
    if name := next((x for x in names if x in BUILT_IN_METRICS), None):
        problem = f"{name} would take the bad answers for right ones"
        raise InputError(f"{problem}; use eval ‹data› on good ones, without their votes")


def count_votes(dataset: Dataset) -> tuple[int, int]:
    good = sum(row.metadata for row in dataset.examples)
    return good, len(dataset.examples) - good


def is_uneven(good: float, bad: float) -> bool:
    return max(good, bad) > MOST_IMBALANCE * min(good, bad)


def balancing(good: int, bad: int) -> dict[str, float]:
    """Return the weights with which both classes count alike, and the larger has 1."""
    counts = {"desirable_weight": good, "undesirable_weight": bad}
    return {key: float(f"{max(good, bad) / count:.3g}") for key, count in counts.items()}
