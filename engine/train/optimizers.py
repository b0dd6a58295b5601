"""Optimizers, written in ops on flat buffers, so that each update fuses into one kernel."""

from dataclasses import dataclass
from typing import Literal, Protocol

from engine.graph.tensor import Tensor
from engine.nn.storage import TrainableWeights
from engine.ops.elementwise import sqrt


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float = 1.0  # the largest global gradient norm; 0 for no limit


class Optimizer(Protocol):
    def scalars(self, step: int) -> list[float]:
        """What `direction` needs to know at this step, counted from 1."""

    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        """In a trace: what to subtract from the weights, per unit of learning rate."""


class Adam:
    def __init__(self, settings: OptimizerSettings, weights: TrainableWeights):
        self.settings = settings
        self.mean, self.square = weights.new_buffer(), weights.new_buffer()

    def scalars(self, step: int) -> list[float]:
        return [1 / (1 - beta**step) for beta in self.settings.betas]

    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        (beta1, beta2), decay = self.settings.betas, self.settings.weight_decay
        decoupled = self.settings.name == "adamw"
        if decay and not decoupled:
            gradient = gradient + decay * weights
        mean = beta1 * self.mean + (1 - beta1) * gradient
        square = beta2 * self.square + (1 - beta2) * gradient * gradient
        self.mean.assign(mean)
        self.square.assign(square)
        direction = mean * scalars[0] / (sqrt(square * scalars[1]) + self.settings.eps)
        return direction + decay * weights if decay and decoupled else direction


class Sgd:
    def __init__(self, settings: OptimizerSettings, weights: TrainableWeights):
        self.settings = settings
        self.velocity = weights.new_buffer() if settings.momentum else None

    def scalars(self, step: int) -> list[float]:
        return []

    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        if self.settings.weight_decay:
            gradient = gradient + self.settings.weight_decay * weights
        if self.velocity is None:
            return gradient
        velocity = self.settings.momentum * self.velocity + gradient
        self.velocity.assign(velocity)
        return velocity


def make_optimizer(settings: OptimizerSettings, weights: TrainableWeights) -> Optimizer:
    return Sgd(settings, weights) if settings.name == "sgd" else Adam(settings, weights)


def clip_factor(norm: float, limit: float) -> float:
    """What scales a gradient down to the norm `limit`, as PyTorch does it."""
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0
