"""Regression: the distance between a number and the head's one output."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from engine.data.examples import Example
from engine.data.labels import Labels
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.ops import losses
from engine.train.objectives.base import RowResult, TrainerContext, column
from engine.train.objectives.prediction import Prediction
from engine.train.statistics import Statistic, mean, pearson, spearman

LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": losses.mse_loss,
    "l1": losses.l1_loss,
    "smooth_l1": losses.smooth_l1_loss,
    "bce": losses.binary_cross_entropy_with_logits,
}
# The standard deviation of labels, such as those from 0 to 1, that the usual rates suit best.
IDEAL_DEVIATION, USUAL_DEVIATIONS = 0.3, (0.1, 2.0)


def label_unit(deviation: float) -> float:
    """Return the power of two by which labels with this standard deviation are best scaled."""
    if not deviation or USUAL_DEVIATIONS[0] <= deviation <= USUAL_DEVIATIONS[1]:
        return 1.0
    return 2.0 ** round(math.log2(deviation / IDEAL_DEVIATION))


class Regress(Prediction):
    """A regression that is optimized as if its labels were divided by `unit`.

    The head's weights, its outputs and the scores are in the labels' own unit all the while.
    """

    def __init__(self, labels: Labels, loss: str, unit: float = 1.0, head: Sequence[str] = ()):
        """`head` names the weights of the last layer, which are in the labels' unit."""
        super().__init__(labels)
        self.loss, self.weight_units = LOSSES[loss], dict.fromkeys(head, unit)
        self.is_logit = loss == "bce"
        is_quadratic = loss == "mse" or (loss == "smooth_l1" and unit < 1)
        self.loss_unit = unit**2 if is_quadratic else unit

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets, reduction="none").sum(1)

    def row_result(self, outputs: HostArray, target: HostArray) -> RowResult:
        reference, predicted = float(target[0]), float(outputs[0])
        value = (1 + math.tanh(predicted / 2)) / 2 if self.is_logit else predicted
        return {"reference": reference, "generated": predicted, "mae": abs(value - reference)}

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        columns = column(results, "reference"), column(results, "generated")
        correlations = {"pearson": pearson(*columns), "spearman": spearman(*columns)}
        return super().statistics(results) | {"mae": mean(column(results, "mae")), **correlations}


class BiasedRegress(Regress):
    """A `Regress` with a new head that has a bias, which starts at the labels' mean."""

    def __init__(self, labels: Labels, loss: str, unit: float, weight: str, start: float):
        self.bias, self.start = weight.removesuffix("weight") + "bias", start
        super().__init__(labels, loss, unit, head=(weight, self.bias))

    def precompute(
        self, trainer: TrainerContext, batches: Iterable[Sequence[Example]], val: Sequence[Example]
    ) -> None:
        if not trainer.weight(self.bias).any():  # or the head is continued
            trainer.set_weight(self.bias, np.full(1, self.start, np.float32))
