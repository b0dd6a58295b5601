"""A regression's objective, suited to the scale and the mean of its labels."""

import numpy as np

from engine.data.dataset import Dataset
from engine.data.labels import Labels
from engine.errors import InputError
from engine.seeds import Purpose, stream
from engine.train.objectives.centered_regress import CenteredRegress
from engine.train.objectives.regress import Regress, label_unit
from entrenar_cli.recipe.schema import Recipe
from entrenar_cli.terminal import Terminal, figure

ROWS_SAMPLED = 2048
# In the labels' standard deviations:
FAR, TOO_FAR = 4, 256  # from 0 to their mean; beyond the second, bf16 cannot even tell them apart
NOTABLE_ERROR = 0.25


def standardized_regression(
    recipe: Recipe, labels: Labels, train: Dataset, hidden_size: int, terminal: Terminal
) -> Regress:
    rows = train.distinct
    rows = rows[stream(0, Purpose.ORDER).permutation(len(rows))[:ROWS_SAMPLED]]
    values = np.array([row.note for row in rows], np.float64)
    mean = float(values.mean())
    deviation = float(values.std()) if np.ptp(values) else abs(mean)
    loss, unit = recipe.task.loss, label_unit(deviation)
    if abs(mean) <= FAR * deviation:
        return Regress(labels, loss, unit)

    problem = (
        f"the labels vary by only {figure(deviation)} around {figure(mean)}, and a decoder's head "
        "has no bias in transformers"
    )
    remedy = f"subtract {figure(mean)} from the labels, and add it to the predictions"
    if abs(mean) > TOO_FAR * deviation:
        raise InputError(f"{problem}, so it cannot tell them apart; {remedy}", rows[0].file)

    def report(error: float) -> None:
        if error > NOTABLE_ERROR * deviation:
            terminal.warn(f"{problem}, which adds errors of about {figure(error)}; {remedy}")

    size = recipe.training.batch_size
    batches = [rows[start : start + size] for start in range(0, len(rows), size)]
    return CenteredRegress(labels, loss, unit, mean, batches, hidden_size, report)
