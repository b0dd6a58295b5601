"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from collections.abc import Sequence

from engine.data.batching.packing import ROW_SPEC, Pack
from engine.data.examples import Example
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.train.objectives.base import PER_ROW, Objective, Scores, Totals, TrainerContext


class Sft(Objective):
    """Next-token cross-entropy, averaged over all the trained tokens of a batch."""

    operand_specs = (PER_ROW, ROW_SPEC)

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        return [totals.row_weights(pack), pack.labels]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        (log_probs, argmax), (weights, labels) = outputs, operands
        loss = -(log_probs * weights).sum()
        return {"loss": loss, "token_accuracy": ((argmax == labels) * weights).sum()}

    def validate(self, trainer: TrainerContext, step: int, rows: Sequence[Example]) -> Scores:
        return {"eval_loss": super().validate(trainer, step, rows)["eval_loss"]}
