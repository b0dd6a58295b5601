"""The base class of the objectives of classification and regression."""

from collections.abc import Sequence

from engine.data.batching.layout import padded
from engine.data.batching.packing import INFERENCE_GROUP, Pack
from engine.data.labels import Labels
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel
from engine.train.objectives.base import PER_ROW, Objective, Totals

TENSORS_IN_TERMS = 24  # about; validation holds them in float64, a value for each row and class


class Prediction(Objective):
    """A loss on the score head's outputs for a text's last token."""

    def __init__(self, labels: Labels, as_flags: bool = False):
        """For `as_flags`, see `Labels.target`."""
        self.labels, self.as_flags = labels, as_flags
        self.operand_specs = (PER_ROW, Spec(("rows", len(labels.names)), dtypes.float32))
        self.host_bytes = TENSORS_IN_TERMS * 8 * (INFERENCE_GROUP + 1) * len(labels.names)

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        return [model.score(hidden)]

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        targets = [self.labels.target(row.metadata, self.as_flags) for row in pack.examples]
        return [totals.row_weights(pack), padded(targets, len(pack.rows))]
