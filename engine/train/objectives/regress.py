"""Regression: the distance between a number and the head's one output."""

from collections.abc import Callable, Sequence

from engine.data.labels import Labels
from engine.graph.tensor import Tensor
from engine.ops import losses
from engine.train.objectives.prediction import Prediction

LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": losses.mse_loss,
    "l1": losses.l1_loss,
    "smooth_l1": losses.smooth_l1_loss,
}


class Regress(Prediction):
    def __init__(self, labels: Labels, loss: str):
        super().__init__(labels)
        self.loss = LOSSES[loss]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        (values,), (shares, targets) = outputs, operands
        return {
            "loss": (self.loss(values, targets, reduction="none").sum(1) * shares).sum(),
            "mae": (abs(values - targets).sum(1) * shares).sum(),
        }
