"""Classifying: cross-entropy for one label a row, and binary cross-entropy for several."""

from collections.abc import Mapping, Sequence

from engine.data.labels import Problem
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.ops import losses
from engine.ops.constants import arange
from engine.ops.reduce import first_largest
from engine.train.objectives.base import Scores
from engine.train.objectives.prediction import Prediction


class Classify(Prediction):
    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        (logits,), (shares, targets) = outputs, operands
        if self.labels.problem is Problem.ONE:
            costs = losses.cross_entropy(logits, targets, reduction="none")
            is_predicted = first_largest(logits, 1, keepdim=True) == arange(logits.shape[1])
        else:
            costs = losses.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(
                1
            )
            is_predicted = logits > 0
        predicted = is_predicted.to(targets.dtype)
        return {
            "loss": (costs * shares).sum(),
            "accuracy": ((abs(predicted - targets).sum(1) == 0) * shares).sum(),
            # For each class: twice its true positives, and those with its false ones of both kinds.
            "hits": (2 * predicted * targets * shares[:, None]).sum(0),
            "mentions": ((predicted + targets) * shares[:, None]).sum(0),
        }

    def scores(self, sums: Mapping[str, HostArray]) -> Scores:
        """The mean F1 is over the classes that are true or predicted at least once."""
        occurs = sums["mentions"] > 0
        f1 = sums["hits"][occurs] / sums["mentions"][occurs]
        means = {name: float(sums[name]) for name in ("loss", "accuracy")}
        return means | {"macro_f1": float(f1.mean()) if len(f1) else 1.0}
