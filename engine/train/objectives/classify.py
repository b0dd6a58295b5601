"""Classification, of one label for each row or of several."""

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
    """Cross-entropy for one label a row, and binary cross-entropy for several."""

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        (logits,), (weights, targets) = outputs, operands
        if self.labels.problem is Problem.ONE:
            row_losses = losses.cross_entropy(logits, targets, reduction="none")
            is_predicted = first_largest(logits, 1, keepdim=True) == arange(logits.shape[1])
        else:
            by_class = losses.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            row_losses, is_predicted = by_class.mean(1), logits > 0
        predicted = is_predicted.to(targets.dtype)
        return {
            "loss": (row_losses * weights).sum(),
            "accuracy": ((abs(predicted - targets).sum(1) == 0) * weights).sum(),
            # The numerator and the denominator of each class's F1.
            "f1_numerator": (2 * predicted * targets * weights[:, None]).sum(0),
            "f1_denominator": ((predicted + targets) * weights[:, None]).sum(0),
        }

    def scores(self, sums: Mapping[str, HostArray]) -> Scores:
        """Add the macro F1, over the classes that are true or predicted at least once."""
        occurs = sums["f1_denominator"] > 0
        f1 = sums["f1_numerator"][occurs] / sums["f1_denominator"][occurs]
        means = {name: float(sums[name]) for name in ("loss", "accuracy")}
        return means | {"macro_f1": float(f1.mean()) if len(f1) else 1.0}
