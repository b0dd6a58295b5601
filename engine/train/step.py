"""One optimizer step, as graphs."""

from engine.data.batching.layout import PER_TOKEN, Limits
from engine.data.batching.packing import Pack, pack_specs
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.graph import Graph, trace
from engine.graph.shapes import Spec
from engine.graph.tensor import Tensor
from engine.models.inputs import RouterOutput
from engine.models.language_model import LanguageModel
from engine.nn.storage import TrainableWeights
from engine.ops.autograd import gradients
from engine.ops.elementwise import sqrt
from engine.ops.views import zeros_like
from engine.train.expert_balance import AUX_LOSS, ExpertBalance
from engine.train.forward import outputs_of
from engine.train.objectives.base import Objective, Totals
from engine.train.optimizers import OptimizerSettings, decays, make_optimizer, rate_ratios

SCALAR = Spec((), dtypes.float32)


class Step:
    """The graphs of an optimizer step, which are traced without a device or any weights.

    The gradient is accumulated over micro-batches, measured, and then applied or discarded.
    """

    def __init__(
        self,
        objective: Objective,
        model: LanguageModel,
        weights: TrainableWeights,
        settings: OptimizerSettings,
        keeps_best: bool = False,
    ):
        self.objective, self.model = objective, model
        self.weights, self.settings = weights, settings
        self.optimizer = make_optimizer(settings, weights.new_buffer, decays(settings, weights))
        self.rate_ratios = rate_ratios(settings, weights)
        self.units = weights.for_each_weight(lambda name: objective.weight_units.get(name, 1.0))
        self.balance = ExpertBalance(model) if model.config.moe else None
        terms = ("loss", *objective.logged, *[AUX_LOSS] * bool(model.config.router_aux_loss_coef))
        self.sums = {name: Tensor(*SCALAR) for name in terms}
        self.totals = [*self.sums.values(), *([self.balance.load] if self.balance else [])]
        # What outlasts a step, in flat buffers.
        self.state = {"weights": weights.master, **self.optimizer.state}
        self.state |= {"best": weights.new_buffer()} if keeps_best else {}

    def accumulate(self, limits: Limits) -> Graph:
        """Trace a micro-batch's forward and backward pass, which add to the gradient.

        Its inputs are the loss scale, dropout's keys, the `operands` and a pack.
        """
        objective, count = self.objective, len(self.objective.operand_specs)
        specs = [*objective.operand_specs, *(self.balance.operand_specs if self.balance else ())]
        units = {self.weights.slots[name].weight: x for name, x in objective.weight_units.items()}

        def accumulate(scale: Tensor, keys: Tensor, *inputs: Tensor) -> list[Tensor]:
            operands, pack = inputs[: len(specs)], inputs[len(specs) :]
            routers: list[RouterOutput] = []
            outputs = outputs_of(objective, self.model, limits, pack, keys, routers)
            terms = objective.terms(outputs, operands[:count])
            if balance := self.balance:
                terms[AUX_LOSS] = balance.loss(routers, operands[count:])
                if factor := balance.coefficient * objective.loss_unit:
                    terms["loss"] = terms["loss"] + factor * terms[AUX_LOSS]
            for name, total in self.sums.items():
                total.assign(total + terms[name])
            loss = terms["loss"] * (scale / objective.loss_unit)
            for weight, gradient in gradients(loss).items():
                total = self.weights.gradients[weight]
                total.assign(total + gradient * units.get(weight, 1.0))
            return []

        return trace(accumulate, [SCALAR, PER_TOKEN, *specs, *pack_specs(limits)])

    def operands(self, pack: Pack, totals: Totals) -> list[HostArray]:
        """Return the inputs that the loss needs for a pack, besides the pack's own."""
        balancing = self.balance.operands(pack, totals) if self.balance else []
        return [*self.objective.operands(pack, totals), *balancing]

    def measure(self) -> Graph:
        """Trace the norm of this rank's shard of the gradient, and the step's `totals`."""
        gradient = self.weights.own_gradient
        return trace(lambda: [sqrt((gradient * gradient).sum()), *self.totals], [])

    def apply(self) -> Graph:
        """Trace the weight update, which also zeroes the gradient unless that is sharded.

        Its inputs are the learning rate, a factor for the gradient, and the optimizer's scalars.
        """
        weights = self.weights

        def apply(lr: Tensor, factor: Tensor, *scalars: Tensor) -> list[Tensor]:
            values, gradient = weights.master / self.units, weights.own_gradient * factor
            direction = self.optimizer.direction(values, gradient, *scalars)
            weights.assign(weights.master - lr * self.rate_ratios * self.units * direction)
            return [] if weights.is_sharded else self._reset()

        return trace(apply, [SCALAR] * (2 + len(self.optimizer.scalars(1))))

    def discard(self) -> Graph:
        return trace(self._reset, [])

    def _reset(self) -> list[Tensor]:
        for total in (self.weights.gradient, *self.totals):
            total.assign(zeros_like(total))
        return []
