"""Supervised fine-tuning: the mean negative log-probability of the trained tokens."""

from collections.abc import Sequence

import numpy as np

from engine.data.batching.packing import Pack
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.train.objectives.base import Objective, RowResult, column
from engine.train.statistics import Statistic, mean


class Sft(Objective):
    """Next-token cross-entropy, averaged over all the trained tokens of a batch."""

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"loss": -(outputs[0] * operands[0]).sum()}

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        log_probs, argmax = outputs
        losses = pack.by_example(-log_probs.astype(np.float64))
        return [
            {"loss": float(x.mean()), "token_accuracy": float(is_right.mean()), "tokens": len(x)}
            for x, is_right in zip(losses, pack.by_example(argmax == pack.labels), strict=True)
        ]

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        return {"eval_loss": mean(column(results, "loss"), column(results, "tokens"))}
