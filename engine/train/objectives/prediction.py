"""The base class of the objectives of classification and regression."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from engine.data.batching.layout import padded
from engine.data.batching.packing import INFERENCE_GROUP, Pack
from engine.data.labels import Labels
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.language_model import LanguageModel
from engine.train.objectives.base import PER_ROW, Objective, RowResult, Totals, on_host

TENSORS_IN_LOSSES = 24  # about; validation holds them in float64, a value for each row and class


class Prediction(Objective):
    """A loss on a classifier's or regressor's outputs."""

    def __init__(self, labels: Labels, as_flags: bool = False):
        """For `as_flags`, see `Labels.target`."""
        self.labels, self.as_flags = labels, as_flags
        self.operand_specs = (PER_ROW, Spec(("rows", len(labels.names)), dtypes.float32))
        self.host_bytes = TENSORS_IN_LOSSES * 8 * (INFERENCE_GROUP + 1) * len(labels.names)

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        return [model.classify(hidden, dropout_keys)]

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss."""

    @abstractmethod
    def row_result(self, outputs: HostArray, target: HostArray) -> RowResult:
        """Return a row's `reference` and `generated` labels, and its metrics besides the loss."""

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        return [totals.row_weights(pack), self._targets(pack)]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        weights, targets = operands
        return {"loss": (self.losses(outputs[0], targets) * weights).sum()}

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        values, targets = outputs[0].astype(np.float64), self._targets(pack)
        losses = self.losses(on_host(values), on_host(targets)).numpy().tolist()
        rows = range(len(pack.examples))
        return [self.row_result(values[i], targets[i]) | {"loss": losses[i]} for i in rows]

    def _targets(self, pack: Pack) -> HostArray:
        targets = [self.labels.target(row.metadata, self.as_flags) for row in pack.examples]
        return padded(targets, len(pack.rows))
