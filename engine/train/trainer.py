"""One optimizer step, as two programs: accumulate a pack's gradient, and update."""

from collections.abc import Sequence

import numpy as np

from engine.data.examples import Example
from engine.data.packing import padded
from engine.graph import dtypes
from engine.graph.graph import trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel
from engine.nn.storage import TrainableWeights, allocate
from engine.ops.derivatives import gradients
from engine.ops.views import zeros_like
from engine.runtime.program import Arena, Program
from engine.train.optimizers import OptimizerSettings, clipped, make_optimizer
from engine.train.sft import PACK_SPECS, Packer, score_pack


class Trainer:
    def __init__(
        self,
        model: LanguageModel,
        weights: TrainableWeights,
        settings: OptimizerSettings,
        packer: Packer,
        arena: Arena,
    ):
        self.model, self.weights, self.settings, self.packer = model, weights, settings, packer
        self.optimizer = make_optimizer(settings, weights)
        self.loss = allocate(arena.backend, (), dtypes.float32)
        self.steps = 0
        shares = Spec(("rows",), dtypes.float32)
        scalars = [Spec((), dtypes.float32)] * (1 + len(self.optimizer.scalars(1)))
        self.accumulation = Program(
            trace(self._accumulate, [shares, *PACK_SPECS]), arena, packer.limits.sizes
        )
        self.updating = Program(trace(self._update, scalars), arena)

    def accumulate(self, examples: Sequence[Example]) -> None:
        """Add up the gradient of the examples' mean loss per trained token, pack by pack."""
        share = 1 / sum(example.trained_count for example in examples)
        for pack in self.packer(examples):
            shares = padded(np.full(pack.trained, share), len(pack.rows))
            self.accumulation(shares, *pack.tokens, pack.rows, pack.labels)

    def update(self, lr: float) -> tuple[float, float]:
        """Apply the accumulated gradient. Returns its loss, and its norm before clipping."""
        self.steps += 1
        loss, norm = self.updating(*map(np.array, [lr, *self.optimizer.scalars(self.steps)]))
        return float(loss), float(norm)

    def _accumulate(self, shares: Tensor, *pack: Tensor) -> list[Tensor]:
        log_probs, _ = score_pack(self.model, self.packer.limits, pack)
        loss = -(log_probs * shares).sum()
        self.loss.assign(self.loss + loss)
        for weight, gradient in gradients(loss).items():
            total = self.weights.gradients[weight]
            total.assign(total + gradient)
        return []

    def _update(self, lr: Tensor, *scalars: Tensor) -> list[Tensor]:
        weights = self.weights
        gradient, norm = clipped(weights.gradient, self.settings.clip)
        weights.assign(
            weights.master - lr * self.optimizer.direction(weights.master, gradient, *scalars)
        )
        for total in (weights.gradient, self.loss):
            total.assign(zeros_like(total))
        return [self.loss, norm]
