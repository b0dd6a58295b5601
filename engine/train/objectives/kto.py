"""KTO (Kahneman-Tversky optimization), which learns from answers that are voted good or bad."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from engine.data.batching.bounds import BatchBounds
from engine.data.batching.layout import padded
from engine.data.batching.packing import INFERENCE_GROUP, ROW_SPEC, Pack
from engine.data.cache.store import digest_of
from engine.data.examples import Example
from engine.events import progress
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.ops.activations import sigmoid
from engine.ops.constants import arange
from engine.ops.elementwise import where
from engine.train.objectives.base import (
    PER_SEQUENCE,
    Advance,
    Batch,
    InferenceContext,
    Objective,
    Requirements,
    RowResult,
    Totals,
    TrainerContext,
    column,
    on_host,
    results_of,
)
from engine.train.objectives.rollouts import token_log_probs
from engine.train.statistics import Statistic, mean


class RowValues(NamedTuple):
    """What a row's loss depends on, besides its answer's log-probability."""

    reference: float  # that log-probability under the reference model
    kl: float  # the reference point, which is the same for all rows of a step
    sign: float  # 1 for a good answer, and -1 for a bad one
    weight: float  # in the loss
    margin_weight: float  # in the mean reward of good answers less that of bad ones


@dataclass
class Kto(Objective):
    """KTO's loss, whose reference model is the initial one.

    The reference point estimates the KL divergence from it. It is the mean log-ratio of a whole
    step's mismatched rows, or of all held-out rows', and at least 0. `state_dict` has the reference
    model's "log_probs" of held-out examples, beside their "digests".
    """

    beta: float
    desirable_weight: float
    undesirable_weight: float
    max_length: int  # at which a mismatched row is cut

    operand_specs = (ROW_SPEC, *[PER_SEQUENCE] * len(RowValues._fields))
    logged = ("reward_margin",)
    is_online = has_reference = True

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        counts = [x.trained_count for x in pack.examples]
        owners = padded(np.repeat(np.arange(len(counts)), counts), len(pack.rows), -1)
        return [owners, *padded([x.metadata for x in pack.examples], pack.num_seqs).T]

    def terms(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        owners, reference, kl, sign, weight, margin_weight = operands
        is_own = owners[:, None] == arange(reference.shape[0])
        log_ratios = where(is_own, outputs[0][:, None], 0).sum(0) - reference
        return {
            "loss": (self._losses(log_ratios, kl, sign) * weight).sum(),
            "reward_margin": (self.beta * log_ratios * margin_weight).sum(),
        }

    def _losses(self, log_ratios: Tensor, kl: Tensor | float, sign: Tensor) -> Tensor:
        return sigmoid(-self.beta * sign * (log_ratios - kl))

    def bounds(self, rows: BatchBounds, samples: Sequence[Sequence[Example]]) -> BatchBounds:
        """Allow for the reference pass, in which each prompt has its own answer and another."""
        both = self.val_bounds(rows)._replace(sequences=2 * rows.sequences)
        return super().bounds(both, [[*batch, *self._mismatched(batch)] for batch in samples])

    def val_bounds(self, rows: BatchBounds) -> BatchBounds:
        longest = max(min(2 * rows.max_seqlen, self.max_length), rows.max_seqlen)
        sequences = min(2 * rows.sequences, INFERENCE_GROUP)
        return BatchBounds(2 * rows.tokens, sequences, longest, longest, longest)

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        return Requirements(forward=("train", "start", "val"))

    def make_batch(self, trainer: TrainerContext, step: int, rows: Sequence[Example]) -> Batch:
        def log_probs(data: str, examples: Sequence[Example]) -> HostArray:
            return np.array([x.sum(dtype=float) for x in token_log_probs(trainer, data, examples)])

        others, count = self._mismatched(rows), len(rows)
        reference = log_probs("start", [*rows, *others])
        kl = _reference_point(log_probs("train", others) - reference[count:])
        signs, weights = self._signs_and_weights(rows)
        margin_weights = signs / np.where(signs > 0, np.sum(signs > 0), np.sum(signs < 0))
        values = map(RowValues, reference, [kl] * count, signs, weights / count, margin_weights)
        examples = [replace(row, metadata=x) for row, x in zip(rows, values, strict=True)]
        return Batch(examples, scores={"kl": kl})

    def precompute(
        self, trainer: TrainerContext, batches: Iterable[Sequence[Example]], val: Sequence[Example]
    ) -> None:
        self.state_dict = self.for_evaluation(trainer, val).state_dict

    def for_evaluation(self, start: InferenceContext, rows: Sequence[Example]) -> "Kto":
        """Run the reference model on those of the rows that it has not been run on."""
        known, examples = self._references(), [*rows, *self._mismatched(rows)]
        if new := [x for x in examples if digest_of(x) not in known]:
            with progress("reference row", len(new)) as advance:
                known |= zip(map(digest_of, new), _summed(start, new, advance), strict=True)
        other, digests = replace(self), np.array([*known], np.uint64)
        other.state_dict = {"digests": digests, "log_probs": np.array([*known.values()])}
        return other

    def evaluate(
        self, model: InferenceContext, rows: Sequence[Example], step: int, advance: Advance
    ) -> list[RowResult]:
        known, rows = self._references(), list(rows)

        def log_ratios(examples: Sequence[Example], advance: Advance) -> HostArray:
            return _summed(model, examples, advance) - [known[digest_of(x)] for x in examples]

        kl = _reference_point(log_ratios(self._mismatched(rows), lambda count: None))
        ratios, (signs, weights) = log_ratios(rows, advance), self._signs_and_weights(rows)
        losses = self._losses(on_host(ratios), kl, on_host(signs)).numpy() * weights
        return [
            {"loss": float(loss), "implicit_reward": float(reward), "label": row.metadata}
            for row, loss, reward in zip(rows, losses, self.beta * ratios, strict=True)
        ]

    def statistics(self, results: Sequence[RowResult]) -> dict[str, Statistic]:
        rewards, are_good = column(results, "implicit_reward"), column(results, "label")
        good, bad = mean(rewards, are_good), mean(rewards, [not x for x in are_good])
        margin = Statistic(len(results), lambda counts: good.of(counts) - bad.of(counts))
        return super().statistics(results) | {"reward_margin": margin}

    def _references(self) -> dict[np.uint64, float]:
        columns = (self.state_dict.get(name, ()) for name in ("digests", "log_probs"))
        return dict(zip(*columns, strict=True))

    def _signs_and_weights(self, rows: Sequence[Example]) -> tuple[HostArray, HostArray]:
        are_good = np.array([row.metadata for row in rows], bool)
        weights = np.where(are_good, self.desirable_weight, self.undesirable_weight)
        return np.where(are_good, 1.0, -1.0), weights

    def _mismatched(self, rows: Sequence[Example]) -> list[Example]:
        """Return each row's prompt with the answer of the row before it. One row alone has none."""

        def joined(row: Example, other: Example) -> Example:
            prompt, answer = slice(row.loss_mask.argmax()), slice(other.loss_mask.argmax(), None)
            ids = np.append(row.ids[prompt], other.ids[answer])
            mask = np.append(row.loss_mask[prompt], other.loss_mask[answer])
            return Example(ids, mask).truncated(self.max_length)

        return list(map(joined, rows, [*rows[-1:], *rows[:-1]])) if len(rows) > 1 else []


def _reference_point(log_ratios: HostArray) -> float:
    return max(float(log_ratios.mean()), 0.0) if len(log_ratios) else 0.0


def _summed(model: InferenceContext, examples: Sequence[Example], advance: Advance) -> HostArray:
    """Return the log-probability of each held-out example's answer, on every rank."""

    def sums(pack: Pack, outputs: Sequence[HostArray]) -> list[float]:
        return [float(x.sum(dtype=float)) for x in pack.by_example(outputs[0])]

    return np.array(results_of(model, examples, sums, advance))
