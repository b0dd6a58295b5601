"""The task of predicting a number from a text."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import numpy as np

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.labels import Labels, Problem
from engine.errors import InputError
from engine.events import warn
from engine.seeds import Purpose, make_rng
from engine.train.objectives.centered_regress import CenteredRegress
from engine.train.objectives.regress import BiasedRegress, Regress, label_unit
from entrenar.tasks.base import Task, TaskInputs
from entrenar.tasks.learning_rates import HEAD_RATES
from entrenar.text import figure

LABELS = Labels.numbered(Problem.VALUE, 1)
ROWS_SAMPLED = 2048
# In the labels' standard deviations:
FAR, TOO_FAR = 4, 256  # from 0 to their mean; beyond the second, bf16 cannot even tell them apart
NOTABLE_ERROR = 0.25


class RegressTask(Task):
    """Regression by a head on a text, or on a pair of texts."""

    name: Literal["regress"] = "regress"
    loss: Literal["mse", "l1", "smooth_l1", "bce"] = "mse"
    standardize: bool = True

    dataset_kind = DatasetKind.VALUES
    metrics = ("eval_loss", "mae", "pearson", "spearman")
    learning_rates = HEAD_RATES
    starter_keys: ClassVar = {"loss": ("mse", "or l1, smooth_l1; bce for a reranker")}
    enough_steps = 2000
    pinned_keys = ("standardize",)

    def head_labels(self, datasets: Sequence[Dataset], inherited: Labels | None) -> Labels:
        rows = datasets[0].distinct[:ROWS_SAMPLED]
        if inherited and self.loss != "bce" and {row.metadata for row in rows} == {0, 1}:
            warn("the labels are 0 and 1; if this is a reranker, task.loss: bce keeps its scale")
        return LABELS

    def objective(self, inputs: TaskInputs) -> Regress:
        if self.loss == "bce":
            require_probabilities(inputs.datasets)
        elif self.standardize:
            return _standardized(self.loss, inputs)
        return Regress(LABELS, self.loss)


def require_probabilities(datasets: Sequence[Dataset]) -> None:
    for row in (row for dataset in datasets for row in dataset.distinct):
        if not 0 <= row.metadata <= 1:
            problem = f"with task.loss: bce, a label must be from 0 to 1, not {row.metadata:g}"
            raise InputError(problem, row.file, row.line)


def _standardized(loss: str, inputs: TaskInputs) -> Regress:
    """Return an objective that suits the scale and the mean of the training labels."""
    rows = inputs.datasets[0].distinct
    rows = rows[make_rng(0, Purpose.ORDER).permutation(len(rows))[:ROWS_SAMPLED]]
    values = np.array([row.metadata for row in rows], np.float64)
    mean = float(values.mean())
    deviation = float(values.std()) if np.ptp(values) else abs(mean)
    unit = label_unit(deviation)
    if inputs.config.encoder:
        return BiasedRegress(LABELS, loss, unit, inputs.config.score, mean)
    if abs(mean) <= FAR * deviation:
        return Regress(LABELS, loss, unit, head=[inputs.config.score])

    spread = f"the labels vary by only {figure(deviation)} around {figure(mean)}"
    problem = f"{spread}, and a decoder's head has no bias in transformers"
    remedy = f"subtract {figure(mean)} from the labels, and add it to the predictions"
    if abs(mean) > TOO_FAR * deviation:
        raise InputError(f"{problem}, so it cannot tell them apart; {remedy}", rows[0].file)

    def report(error: float) -> None:
        if error > NOTABLE_ERROR * deviation:
            warn(f"{problem}, which adds errors of about {figure(error)}; {remedy}")

    size = inputs.recipe.training.batch_size
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    return CenteredRegress(LABELS, loss, unit, mean, batches, inputs.config.hidden_size, report)
