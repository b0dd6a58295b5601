"""Regression: the distance between a number and the head's one output."""

import math
from collections.abc import Callable, Sequence

from engine.data.labels import Labels
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.linear import SCORE
from engine.ops import losses
from engine.train.objectives.base import RowResult, column
from engine.train.objectives.prediction import Prediction
from engine.train.statistics import Statistic, mean

LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": losses.mse_loss,
    "l1": losses.l1_loss,
    "smooth_l1": losses.smooth_l1_loss,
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

    def __init__(self, labels: Labels, loss: str, unit: float = 1.0):
        super().__init__(labels)
        self.loss, self.weight_units = LOSSES[loss], {SCORE: unit}
        is_quadratic = loss == "mse" or (loss == "smooth_l1" and unit < 1)
        self.loss_unit = unit**2 if is_quadratic else unit

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets, reduction="none").sum(1)

    def row_result(self, outputs: HostArray, target: HostArray) -> RowResult:
        reference, predicted = float(target[0]), float(outputs[0])
        return {"reference": reference, "generated": predicted, "mae": abs(predicted - reference)}

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        return super().statistics(results) | {"mae": mean(column(results, "mae"))}
