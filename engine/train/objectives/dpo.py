"""DPO: a chosen answer should gain more log-probability than a rejected one.

The gains are measured from the starting policy, which is run once, before the first step.
"""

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
from engine.train.objectives.base import Forward, Requirements, TrainerContext
from engine.train.objectives.preference import Preference


@dataclass
class Dpo(Preference):
    digests: HostArray  # of all the distinct pairs, sorted

    averages = False

    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        return softplus(-margins)

    def baseline(self, pair: Example) -> float:
        return float(self.state_dict["leads"][self._place(pair)])

    def requirements(self, train: BatchBounds, val: BatchBounds | None) -> Requirements:
        return Requirements(forward=("train", "val"))

    def precompute(
        self, trainer: TrainerContext, batches: Iterable[Sequence[Example]], val: Sequence[Example]
    ) -> Iterator[int]:
        """In the batches of the first epoch, so that its first step meets the very same numbers."""
        leads, group = np.full(len(self.digests), np.nan), trainer.group
        self.state_dict = {"leads": leads}
        for batch in batches:
            self._note_leads(trainer.forward("train"), trainer.shard(batch))
            yield len(batch)
        for start in range(0, len(val), size := group.size * INFERENCE_GROUP):
            chunk = val[start : start + size]
            self._note_leads(trainer.forward("val"), chunk[group.rank :: group.size])
            yield len(chunk)
        (known,) = np.nonzero(~np.isnan(leads))
        for places, values in group.all_gather_object((known, leads[known])):
            leads[places] = values

    def _note_leads(self, forward: Forward, pairs: Sequence[Example]) -> None:
        for pack, (log_probs, _) in forward([x for x in pairs if np.isnan(self.baseline(x))]):
            sums = np.bincount(self.owners(pack) + 1, log_probs)[1:]
            self.state_dict["leads"][list(map(self._place, pack.examples))] = sums[::2] - sums[1::2]

    def _place(self, pair: Example) -> int:
        return int(self.digests.searchsorted(digest_of(pair)))
