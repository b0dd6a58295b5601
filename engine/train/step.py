"""One optimizer step, as graphs. They need no device and no weights.

The gradient is accumulated pack by pack, measured, and then either applied or discarded.
"""

from engine.data.packing import PACK_SPECS, Limits
from engine.graph import dtypes
from engine.graph.graph import Graph, trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.decoder import LanguageModel
from engine.nn.storage import TrainableWeights
from engine.ops.derivatives import gradients
from engine.ops.elementwise import sqrt
from engine.ops.views import zeros_like
from engine.train.optimizers import OptimizerSettings, decays, make_optimizer, rate_ratios
from engine.train.sft import score_pack

SCALAR = Spec((), dtypes.float32)


class Step:
    def __init__(
        self,
        model: LanguageModel,
        weights: TrainableWeights,
        settings: OptimizerSettings,
        keeps_best: bool = False,
    ):
        self.model, self.weights, self.settings = model, weights, settings
        self.optimizer = make_optimizer(settings, weights.new_buffer, decays(settings, weights))
        self.rate_ratios = rate_ratios(settings, weights)
        self.loss = Tensor(*SCALAR)
        # What outlasts a step, in flat buffers.
        self.state = {"weights": weights.master, **self.optimizer.state}
        self.state |= {"best": weights.new_buffer()} if keeps_best else {}

    def accumulate(self, limits: Limits) -> Graph:
        """Takes the loss scale, each trained row's share of the loss, dropout's keys and a pack."""

        def accumulate(scale: Tensor, shares: Tensor, keys: Tensor, *pack: Tensor) -> list[Tensor]:
            log_probs, _ = score_pack(self.model, limits, pack, keys)
            loss = -(log_probs * shares).sum()
            self.loss.assign(self.loss + loss)
            for weight, gradient in gradients(loss * scale).items():
                total = self.weights.gradients[weight]
                total.assign(total + gradient)
            return []

        shares, keys = Spec(("rows",), dtypes.float32), Spec(("tokens",), dtypes.int32)
        return trace(accumulate, [SCALAR, shares, keys, *PACK_SPECS])

    def measure(self) -> Graph:
        """Gives the loss and the gradient's norm."""
        gradient = self.weights.gradient
        return trace(lambda: [self.loss, sqrt((gradient * gradient).sum())], [])

    def apply(self) -> Graph:
        """Takes the learning rate, a factor for the gradient, and the optimizer's scalars."""
        weights = self.weights

        def apply(lr: Tensor, factor: Tensor, *scalars: Tensor) -> list[Tensor]:
            direction = self.optimizer.direction(
                weights.master, weights.gradient * factor, *scalars
            )
            weights.assign(weights.master - lr * self.rate_ratios * direction)
            return self._reset()

        return trace(apply, [SCALAR] * (2 + len(self.optimizer.scalars(1))))

    def discard(self) -> Graph:
        return trace(self._reset, [])

    def _reset(self) -> list[Tensor]:
        for total in (self.weights.gradient, self.loss):
            total.assign(zeros_like(total))
        return []
