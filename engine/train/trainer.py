"""Running optimizer steps as planned."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.data.examples import Example
from engine.data.packing import padded
from engine.formats.weights import OnDevice, Weights
from engine.graph.dtypes import HostArray
from engine.nn.storage import fill
from engine.runtime.program import Arena, Program
from engine.seeds import Purpose, stream
from engine.train.evaluation import Evaluator
from engine.train.optimizers import clip_factor
from engine.train.planning import Plan, Planner
from engine.train.scaler import LossScaler


class Outcome(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    applied: bool  # only if both are finite; otherwise nothing has changed but the loss scale


def dropout_keys(examples: Sequence[Example], seed: int, step: int) -> dict[Example, HostArray]:
    """A key for each token, which does not depend on how the examples are packed."""
    random = stream(seed, Purpose.DROPOUT, step)
    return {x: random.integers(2**31, size=len(x), dtype=np.int32) for x in examples}


class Trainer:
    def __init__(self, planner: Planner, plan: Plan, scaler: LossScaler | None, seed: int):
        self.graphs, self.backend = planner.step, planner.backend
        self.scaler, self.seed = scaler, seed
        self.updates = 0
        arena = Arena(self.backend)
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

    def values(self) -> Weights:
        """As they will be whenever they are read."""
        weights = self.graphs.weights
        return OnDevice({name: weights.array(weights.master, name) for name in weights.slots})

    def step(self, number: int, examples: Sequence[Example], lr: float) -> Outcome:
        """On the examples' mean loss per trained token."""
        scale = self.scaler.scale if self.scaler else 1.0
        share = 1 / sum(example.trained_count for example in examples)
        keys = dropout_keys(examples, self.seed, number)
        for pack in self._packer(examples):
            shares = padded(np.full(pack.trained, share), len(pack.rows))
            pack_keys = padded(
                np.concatenate([keys[x] for x in pack.examples]), len(pack.tokens[0])
            )
            self._accumulate(
                np.array(scale), shares, pack_keys, *pack.tokens, pack.rows, pack.labels
            )
        loss, scaled_norm = map(float, self._measure())
        norm, finite = scaled_norm / scale, math.isfinite(loss + scaled_norm)
        if finite:
            self.updates += 1
            factor = clip_factor(norm, self.graphs.settings.clip) / scale
            self._apply(*map(np.array, [lr, factor, *self.graphs.optimizer.scalars(self.updates)]))
        else:
            self._discard()
        if self.scaler:
            self.scaler.record(overflowed=not finite)
        return Outcome(loss, norm, finite)
