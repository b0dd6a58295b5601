"""Running optimizer steps as planned."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from engine.data.examples import Example
from engine.data.packing import padded
from engine.formats.weights import OnDevice, Weights
from engine.graph.array import Array
from engine.graph.dtypes import HostArray
from engine.nn.storage import fill
from engine.runtime.program import Arena, Program
from engine.seeds import Purpose, stream
from engine.train.evaluation import Evaluator
from engine.train.optimizers import clip_factor
from engine.train.planning import Plan, Planner
from engine.train.scaler import LossScaler


def dropout_keys(examples: Sequence[Example], seed: int, step: int) -> dict[Example, HostArray]:
    """A key for each token, which does not depend on how the examples are packed."""
    random = stream(seed, Purpose.DROPOUT, step)
    return {x: random.integers(2**31, size=len(x), dtype=np.int32) for x in examples}


class Trainer:
    def __init__(self, planner: Planner, plan: Plan, scaler: LossScaler | None, seed: int):
        self.graphs, self.backend = planner.step, planner.backend
        self.scaler, self.seed = scaler, seed
        self.arena = arena = Arena(self.backend)
        self._packer = plan.accumulate.packer
        self._accumulate, self._measure, self._apply, self._discard = (
            Program(blueprint, arena)
            for blueprint in (
                plan.accumulate.blueprint,
                planner.measure,
                planner.apply,
                planner.discard,
            )
        )
        self.evaluator = plan.evaluate and Evaluator(
            planner.work.val, plan.evaluate.packer, Program(plan.evaluate.blueprint, arena)
        )

    def load(self, values: Weights) -> None:
        """Start from these values of the trained weights."""
        self.graphs.weights.load(values.pieces, self.backend)
        fill(self.graphs.loss, [], self.backend)

    def state(self) -> dict[str, Weights]:
        """Each of `Step.state`, by the weights' names, as it will be whenever it is read."""
        weights = self.graphs.weights
        return {
            kind: OnDevice({name: weights.array(flat, name) for name in weights.slots})
            for kind, flat in self.graphs.state.items()
        }

    def restore(self, saved: Callable[[str], Weights]) -> None:
        """From what `state` gave."""
        self.load(saved("weights"))
        for kind, flat in self.graphs.state.items():
            if kind != "weights":
                self.graphs.weights.write([flat], saved(kind).pieces, self.backend)

    def keep_as_best(self) -> None:
        best, master = (self.graphs.state[kind].data for kind in ("best", "weights"))
        self.backend.copy(cast(Array, best), cast(Array, master))

    def accumulate(self, number: int, examples: Sequence[Example]) -> tuple[float, float]:
        """The examples' mean loss per trained token, and its gradient's norm."""
        share = 1 / sum(example.trained_count for example in examples)
        keys = dropout_keys(examples, self.seed, number)
        for pack in self._packer(examples):
            shares = padded(np.full(pack.trained, share), len(pack.rows))
            pack_keys = padded(
                np.concatenate([keys[x] for x in pack.examples]), len(pack.tokens[0])
            )
            self._accumulate(
                np.array(self._scale), shares, pack_keys, *pack.tokens, pack.rows, pack.labels
            )
        loss, scaled_norm = map(float, self._measure())
        return loss, scaled_norm / self._scale

    def update(self, number: int, lr: float, norm: float) -> None:
        """Apply that gradient, as the update with this number, or discard it if it overflowed."""
        if finite := math.isfinite(norm):
            factor = clip_factor(norm, self.graphs.settings.clip) / self._scale
            self._apply(*map(np.array, [lr, factor, *self.graphs.optimizer.scalars(number)]))
        else:
            self._discard()
        if self.scaler:
            self.scaler.record(overflowed=not finite)

    @property
    def _scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0
