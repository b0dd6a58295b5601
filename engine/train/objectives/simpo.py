"""SimPO: a chosen answer's mean log-probability should lead by a margin. It has no reference."""

from dataclasses import dataclass

from engine.graph.tensor import Tensor
from engine.ops.activations import softplus
from engine.train.objectives.preference import Preference


@dataclass
class Simpo(Preference):
    gamma: float  # that margin, in rewards

    averages = True

    def losses(self, chosen: Tensor, rejected: Tensor, margins: Tensor) -> Tensor:
        return softplus(self.gamma - margins)
