"""ORPO: fine-tuning on the chosen sequence, with a penalty on the odds of the rejected answer.

As in TRL, that fine-tuning includes the prompt.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.data.batching.layout import padded
from engine.data.batching.packing import Pack
from engine.data.examples import Example
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.ops.activations import softplus
from engine.ops.elementwise import apply, clamp, log
from engine.train.objectives.base import PER_ROW, RowResult, Totals, column
from engine.train.objectives.preference import OPERANDS, Preference
from engine.train.statistics import Statistic, mean

MAX_LOG_PROB = -1e-12  # at 0 the odds are infinite


def _log_odds(log_probs: Tensor) -> Tensor:
    return log_probs - log(-apply("expm1", clamp(log_probs, max=MAX_LOG_PROB)))


class Orpo(Preference):
    averages = True
    operand_specs = (*OPERANDS, PER_ROW)

    def preprocess(self, row: Example) -> Example:
        trained = row.loss_mask.copy()
        trained[1 : row.rejected_start] = True
        return replace(row, loss_mask=trained, metadata=row.loss_mask[trained])

    def answers(self, pair: Example) -> HostArray:
        return np.asarray(pair.metadata)

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        is_chosen = np.concatenate([pair.scored < pair.rejected_start for pair in pack.examples])
        return [*super().operands(pack, totals), padded(is_chosen / totals.leading, len(pack.rows))]

    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        return self.beta * softplus(_log_odds(rejected) - _log_odds(chosen))

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        terms = super().terms(outputs, operands)
        return terms | {"loss": terms["loss"] - (outputs[0] * operands[-1]).sum()}

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        """Add the chosen sequence's `nll`, a mean over its `tokens`, to each pair's odds loss."""
        results, log_probs = super().row_results(pack, outputs), pack.by_example(outputs[0])
        for result, pair, values in zip(results, pack.examples, log_probs, strict=True):
            chosen = values[pair.scored < pair.rejected_start].astype(np.float64)
            result |= {"nll": float(-chosen.mean()), "tokens": len(chosen)}
        return results

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        statistics = super().statistics(results)
        odds, nll = statistics["eval_loss"], mean(column(results, "nll"), column(results, "tokens"))
        return statistics | {"eval_loss": Statistic(odds.rows, lambda n: odds.of(n) + nll.of(n))}
