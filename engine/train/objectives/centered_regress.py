"""Regression on labels that lie far from 0, with a head that has no bias.

transformers gives a decoder's head no bias, so its weights must supply the labels' mean from the
hidden states, which gradient descent learns badly. The steps therefore train as if there were a
bias, and least squares finds the part of the weights, the intercept, that stands in for it. A
small penalty meanwhile teaches the model to keep that part's output the same on every row.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from engine.data.batching.bounds import BatchBounds
from engine.data.batching.packing import Pack
from engine.data.examples import Example
from engine.data.labels import Labels
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.language_model import LanguageModel
from engine.ops.views import zeros_like
from engine.train.objectives.base import Requirements, Totals, TrainerContext
from engine.train.objectives.regress import Regress

SCORE = "score.weight"  # of a decoder
RIDGE = 1e-3  # as a share of the hidden states' mean square
PENALTY = 0.02  # the weight of the loss between the first intercept's output and the mean


class CenteredRegress(Regress):
    """A `Regress` whose steps take the intercept out of the head, and `mean` out of the labels.

    The intercept is fitted to the rows of `batches`: first, for each validation, and last.
    `report` then receives the mean error that it adds to a prediction.
    """

    is_online = True  # a step's operands hold the intercept, which a validation replaces

    def __init__(
        self,
        labels: Labels,
        loss: str,
        unit: float,
        mean: float,
        batches: Sequence[Sequence[Example]],
        hidden_size: int,
        report: Callable[[float], None],
    ):
        super().__init__(labels, loss, unit, head=[SCORE])
        self.mean, self.batches, self.report = mean, batches, report
        vector = Spec((1, hidden_size), dtypes.float32)
        self.operand_specs = (*self.operand_specs, Spec((1, 1), dtypes.float32), vector, vector)
        rows = sum(map(len, batches))
        self.host_bytes += 8 * rows * (2 * hidden_size + 4 * rows)

    def outputs(
        self, model: LanguageModel, hidden: Tensor, labels: Tensor, dropout_keys: Tensor | None
    ) -> Sequence[Tensor]:
        return [model.score(hidden), hidden.to(dtypes.float32)]

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        intercepts = self.state_dict["intercept"], self.state_dict["first_intercept"]
        return [*super().operands(pack, totals), np.full((1, 1), self.mean), *intercepts]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        (values, hidden), (weights, targets, mean, *intercepts) = outputs, operands
        bias, first_bias = ((hidden * x).sum(1, keepdim=True) for x in intercepts)
        terms = super().terms([values - bias], [weights, targets - mean])
        drift = super().terms([first_bias - mean], [weights, zeros_like(targets)])["loss"]
        return terms | {"loss": terms["loss"] + PENALTY * drift}

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        return Requirements(forward=("train", "val"))

    def precompute(
        self, trainer: TrainerContext, batches: Iterable[Sequence[Example]], val: Sequence[Example]
    ) -> None:
        """Make the head's mean output the labels' mean, whether it is new or continued."""
        hidden, group = self._hidden_states(trainer), trainer.group
        ones, _ = group.broadcast_object(lambda: _fit_ones(hidden))
        output = group.broadcast_object(lambda: float((hidden @ trainer.weight(SCORE).T).mean()))
        loaded, first = output * ones, self.mean * ones
        at_start = {"loaded_intercept": loaded, "first_intercept": first}
        self.state_dict = {"intercept": loaded, **at_start}
        self._replace_intercept(trainer, ones)

    def initial_state_dict(self) -> Mapping[str, HostArray]:
        return {**self.state_dict, "intercept": self.state_dict["loaded_intercept"]}

    def before_validation(self, trainer: TrainerContext) -> None:
        self._refit(trainer)

    def finish(self, trainer: TrainerContext) -> None:
        self.report(abs(self.mean) * self._refit(trainer))

    def _refit(self, trainer: TrainerContext) -> float:
        hidden = self._hidden_states(trainer)
        ones, error = trainer.group.broadcast_object(lambda: _fit_ones(hidden))
        self._replace_intercept(trainer, ones)
        return error

    def _hidden_states(self, trainer: TrainerContext) -> HostArray:
        forward, group = trainer.forward("train"), trainer.group
        own = self.batches[group.rank :: group.size]
        parts = [h[: pack.scored].copy() for batch in own for pack, (_, h) in forward(batch)]
        return np.concatenate([*chain(*group.all_gather_object(parts))], dtype=np.float64)

    def _replace_intercept(self, trainer: TrainerContext, ones: HostArray) -> None:
        intercept = self.mean * ones
        weight = trainer.weight(SCORE) + (intercept - self.state_dict["intercept"])
        with trainer.group.atomic():  # a checkpoint needs the weights and the intercept to agree
            trainer.set_weight(SCORE, weight)
            self.state_dict = {**self.state_dict, "intercept": intercept}


def _fit_ones(hidden: HostArray) -> tuple[HostArray, float]:
    """Ridge regression for weights that give 1 on every row, with its leave-one-out mean error."""
    gram = hidden @ hidden.T
    gram[np.diag_indices_from(gram)] += RIDGE * len(hidden) * np.mean(hidden**2)
    inverse = np.linalg.inv(gram)
    duals = inverse.sum(1)
    return (duals @ hidden)[None].astype(np.float32), float(abs(duals / inverse.diagonal()).mean())
