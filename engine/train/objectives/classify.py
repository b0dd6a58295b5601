"""Classification, of one label for each row or of several."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.data.labels import Problem
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.ops import losses
from engine.train.objectives.base import RowResult, column
from engine.train.objectives.prediction import Prediction
from engine.train.statistics import Statistic, macro_f1, matthews, mean


class Classify(Prediction):
    """Cross-entropy for one label a row, and binary cross-entropy for several."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.labels.problem is Problem.ONE:
            return losses.cross_entropy(outputs, targets, reduction="none")
        return losses.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(1)

    def row_result(self, outputs: HostArray, target: HostArray) -> RowResult:
        reference, predicted = self.labels.predicted(target), self.labels.predicted(outputs)
        result = {"reference": reference, "generated": predicted}
        if self.labels.problem is Problem.ONE:
            with np.errstate(invalid="ignore"):  # its loss tells of outputs that are not finite
                confidence = self.labels.probabilities(outputs).max()
            result["probability"] = float(confidence)
        return result | {"accuracy": float(reference == predicted)}

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        true: list[Any] = [as_classes(result["reference"]) for result in results]
        found: list[Any] = [as_classes(result["generated"]) for result in results]
        accuracy, f1 = mean(column(results, "accuracy")), macro_f1(true, found)
        if self.labels.problem is Problem.SEVERAL:  # each class of each row is a yes or a no
            true, found = ([self.labels.target(x) for x in rows] for rows in (true, found))
        own = {"accuracy": accuracy, "macro_f1": f1, "matthews": matthews(true, found)}
        return super().statistics(results) | own


def as_classes(label: Any) -> list[str]:
    """Return a row's class, or its classes, as a list."""
    return label if isinstance(label, list) else [label]
