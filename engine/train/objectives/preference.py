"""What the objectives on chosen and rejected answers have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from engine.data.batching.layout import padded
from engine.data.batching.packing import ROW_SPEC, Pack
from engine.data.examples import Example
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import where
from engine.train.objectives.base import PER_ROW, Objective, Totals

PER_PAIR = Spec(("seqs",), dtypes.float32)
OPERANDS: Sequence[Spec] = (ROW_SPEC, PER_ROW, PER_PAIR, PER_PAIR)
ROUNDING = 1e-6  # of a sum in float32; a margin within it is a tie


@dataclass
class Preference(Objective):
    """An answer's reward is `beta` times its log-probability, less any baseline."""

    beta: float

    averages: ClassVar[bool]  # whether that log-probability is a mean over its tokens, or their sum
    operand_specs = OPERANDS
    logged = ("reward_accuracy", "reward_margin")

    @abstractmethod
    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        """Of each pair, from its log-probabilities and the difference of its rewards."""

    def baseline(self, pair: Example) -> float:
        """By how much its log-probabilities differ at a margin of 0."""
        return 0.0

    def answers(self, pair: Example) -> HostArray:
        """Which of its scored tokens belong to an answer."""
        return np.ones(pair.trained_count, bool)

    def owners(self, pack: Pack) -> HostArray:
        """For each row, 2 * its pair's number, plus 1 if it is rejected; -1 outside the answers."""
        parts = [
            np.where(self.answers(pair), 2 * number + (pair.scored >= pair.rejected_start), -1)
            for number, pair in enumerate(pack.examples)
        ]
        return padded(np.concatenate(parts), len(pack.rows), -1)

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        owners = self.owners(pack)
        weights = 1 / np.bincount(owners + 1)[owners + 1] if self.averages else np.ones(len(owners))
        shares = np.full(len(pack.examples), 1 / totals.examples)
        baselines = list(map(self.baseline, pack.examples))
        return [
            owners,
            weights,
            padded(shares, pack.num_seqs),
            padded(baselines, pack.num_seqs),
        ]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        owners, weights, shares, baselines, *_ = operands
        weighted, firsts = (outputs[0] * weights)[:, None], 2 * arange(shares.shape[0])
        chosen, rejected = (
            where(owners[:, None] == firsts + side, weighted, 0).sum(0) for side in (0, 1)
        )
        lead = chosen - rejected - baselines
        return {
            "loss": (self.losses(chosen, rejected, self.beta * lead) * shares).sum(),
            "reward_accuracy": ((lead > -ROUNDING * (chosen + rejected)) * shares).sum(),
            "reward_margin": (self.beta * lead * shares).sum(),
        }
