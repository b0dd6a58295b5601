"""The base class of the objectives on chosen and rejected answers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from engine.data.batching.layout import padded
from engine.data.batching.packing import ROW_SPEC, Pack
from engine.data.examples import Example
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import where
from engine.train.objectives.base import (
    PER_ROW,
    PER_SEQUENCE,
    Objective,
    RowResult,
    Totals,
    column,
    on_host,
)
from engine.train.statistics import Statistic, mean

OPERANDS: Sequence[Spec] = (ROW_SPEC, PER_ROW, PER_SEQUENCE, PER_SEQUENCE)
ROUNDING = 1e-6  # of a sum in float32; a margin within it is a tie


@dataclass
class Preference(Objective):
    """A loss on pairs. An answer's reward is `beta` times its log-probability, less a baseline."""

    beta: float

    averages: ClassVar[bool]  # whether that log-probability is a mean over its tokens, or their sum
    operand_specs = OPERANDS
    logged = ("reward_accuracy", "reward_margin")

    @abstractmethod
    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        """Return each pair's loss, from its log-probabilities and its reward margin."""

    def baseline(self, pair: Example) -> float:
        """Return the difference of a pair's log-probabilities at which its margin is 0."""
        return 0.0

    def answers(self, pair: Example) -> HostArray:
        """Return a mask of those of a pair's scored tokens that belong to an answer."""
        return np.ones(pair.trained_count, bool)

    def owners(self, pack: Pack) -> HostArray:
        """Return each scored token's answer: 2 * its pair, plus 1 if rejected, or else -1."""
        parts = [
            np.where(self.answers(pair), 2 * number + (pair.scored >= pair.rejected_start), -1)
            for number, pair in enumerate(pack.examples)
        ]
        return padded(np.concatenate(parts), len(pack.rows), -1)

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        owners = self.owners(pack)
        weights = 1 / np.bincount(owners + 1)[owners + 1] if self.averages else np.ones(len(owners))
        pair_weights = np.full(len(pack.examples), 1 / totals.examples)
        baselines = np.array([self.baseline(pair) for pair in pack.examples])
        per_pair = [padded(x, pack.num_seqs) for x in (pair_weights, baselines)]
        return [owners, weights, *per_pair]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        pair_weights, by_pair = operands[2], self._by_pair(outputs[0], operands)
        return {name: (x * pair_weights).sum() for name, x in by_pair.items()}

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        operands = list(map(on_host, self.operands(pack, Totals.of(pack.examples))))
        columns = {k: x.numpy() for k, x in self._by_pair(on_host(outputs[0]), operands).items()}
        return [{k: float(x[i]) for k, x in columns.items()} for i in range(len(pack.examples))]

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        rewards = {name: mean(column(results, name)) for name in self.logged}
        return super().statistics(results) | rewards

    def _by_pair(self, log_probs: Tensor, operands: Sequence[Tensor]) -> dict[str, Tensor]:
        owners, weights, _, baselines, *_ = operands
        weighted, firsts = (log_probs * weights)[:, None], 2 * arange(baselines.shape[0])
        chosen = where(owners[:, None] == firsts, weighted, 0).sum(0)
        rejected = where(owners[:, None] == firsts + 1, weighted, 0).sum(0)
        lead = chosen - rejected - baselines
        return {
            "loss": self.losses(chosen, rejected, self.beta * lead),
            "reward_accuracy": lead > -ROUNDING * (chosen + rejected),
            "reward_margin": self.beta * lead,
        }
