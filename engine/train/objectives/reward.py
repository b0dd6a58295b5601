"""Reward modeling: a head is trained to score a chosen answer above a rejected one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.data.batching.layout import padded
from engine.data.batching.packing import Pack
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.language_model import LanguageModel
from engine.ops.activations import softplus
from engine.ops.elementwise import where
from engine.ops.indexing import take_rows
from engine.train.objectives.base import (
    INDICES,
    PER_SEQUENCE,
    Objective,
    RowResult,
    Totals,
    column,
    on_host,
)
from engine.train.statistics import Statistic, mean


@dataclass
class BradleyTerry(Objective):
    """The mean of -log sigmoid(chosen - rejected - margin), where a row's metadata is its margin.

    `center` weighs the square of each pair's sum, which keeps the rewards around 0.
    """

    center: float = 0.0

    operand_specs = (INDICES, INDICES, PER_SEQUENCE, PER_SEQUENCE)
    logged = ("reward_accuracy", "reward_margin")

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        return [model.classify(hidden, dropout_keys)]

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        chosen, margins = 2 * np.arange(len(pack.examples)), [x.metadata for x in pack.examples]
        weights = np.full(len(chosen), 1 / totals.examples)
        return [padded(x, pack.num_seqs) for x in (chosen, chosen + 1, margins, weights)]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        *indices, margins, weights = operands
        chosen, rejected = (take_rows(outputs[0], x).reshape(*x.shape) for x in indices)
        by_pair = self._by_pair(chosen, rejected, margins)
        return {name: (x * weights).sum() for name, x in by_pair.items()}

    def row_results(self, pack: Pack, outputs: Sequence[HostArray]) -> list[RowResult]:
        chosen, rejected = outputs[0][: pack.scored].reshape(-1, 2).T
        margins = np.array([x.metadata for x in pack.examples])
        by_pair = self._by_pair(*map(on_host, (chosen, rejected, margins)))
        columns = {name: x.numpy() for name, x in by_pair.items()}
        columns |= {"chosen_reward": chosen, "rejected_reward": rejected}
        return [{k: float(x[i]) for k, x in columns.items()} for i in range(len(chosen))]

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        rewards = {name: mean(column(results, name)) for name in self.logged}
        return super().statistics(results) | rewards

    def _by_pair(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> dict[str, Tensor]:
        lead, total = chosen - rejected, chosen + rejected
        loss = softplus(margins - lead) + self.center * total * total
        accuracy = where(lead == 0, 0.5, (lead > 0).to(lead.dtype))  # a new head gives only ties
        return {"loss": loss, "reward_accuracy": accuracy, "reward_margin": lead}
