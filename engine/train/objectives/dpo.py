"""DPO (direct preference optimization)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from engine.data.batching.bounds import BatchBounds
from engine.data.batching.packing import INFERENCE_GROUP
from engine.data.cache.store import digest_of
from engine.data.examples import Example
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.ops.activations import softplus
from engine.train.objectives.base import Forward, InferenceContext, Requirements, TrainerContext
from engine.train.objectives.preference import Preference


@dataclass
class Dpo(Preference):
    """DPO's loss, whose reference policy is the initial model, run once before the first step.

    `state_dict["leads"]` has each pair's reference log-ratio of chosen to rejected.
    """

    digests: HostArray  # of the distinct pairs of training and validation, sorted

    averages, has_reference = False, True

    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        return softplus(-margins)

    def baseline(self, pair: Example) -> float:
        return float(self.state_dict["leads"][self._index(pair)])

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        return Requirements(forward=("train", "val"))

    def precompute(
        self, trainer: TrainerContext, batches: Iterable[Sequence[Example]], val: Sequence[Example]
    ) -> Iterator[int]:
        """Run the reference pass in the first epoch's batches, so that step 1 has margins of 0."""
        self.state_dict = {"leads": np.full(len(self.digests), np.nan)}
        for batch in batches:
            self._record_log_ratios(trainer.forward("train"), trainer.shard(batch))
            yield len(batch)
        yield from self._record_held_out(trainer, val)

    def for_evaluation(self, start: InferenceContext, rows: Sequence[Example]) -> "Dpo":
        """Run the reference pass on those of the rows that it has not been run on."""
        other = Dpo(self.beta, np.unique(list(map(digest_of, rows))))
        other.state_dict = {"leads": (leads := np.full(len(other.digests), np.nan))}
        if self.state_dict:
            _, ours, theirs = np.intersect1d(self.digests, other.digests, return_indices=True)
            leads[theirs] = self.state_dict["leads"][ours]
        list(other._record_held_out(start, rows))
        return other

    def _record_held_out(self, start: InferenceContext, rows: Sequence[Example]) -> Iterator[int]:
        """Record these rows' log-ratios, and then give every rank all that any has recorded."""
        leads, group = self.state_dict["leads"], start.group
        for first in range(0, len(rows), size := group.size * INFERENCE_GROUP):
            chunk = rows[first : first + size]
            self._record_log_ratios(start.forward("val"), chunk[group.rank :: group.size])
            yield len(chunk)
        (known,) = np.nonzero(~np.isnan(leads))
        for indices, values in group.all_gather_object((known, leads[known])):
            leads[indices] = values

    def _record_log_ratios(self, forward: Forward, pairs: Sequence[Example]) -> None:
        for pack, (log_probs, _) in forward([x for x in pairs if np.isnan(self.baseline(x))]):
            sums = np.bincount(self.owners(pack) + 1, log_probs)[1:]
            self.state_dict["leads"][list(map(self._index, pack.examples))] = sums[::2] - sums[1::2]

    def _index(self, pair: Example) -> int:
        return int(self.digests.searchsorted(digest_of(pair)))
