"""Optimizers, written in ops on flat buffers so that an update is one kernel, and schedules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from engine.graph.tensor import Operand, Tensor
from engine.nn.linear import in_head
from engine.nn.lora import B_SUFFIX, EMBEDDING_B, MAGNITUDE
from engine.nn.storage import TrainableWeights
from engine.ops.elementwise import sqrt

CLIP_EPS = 1e-6


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimizer's name and hyperparameters, apart from the learning rate."""

    name: Literal["adamw", "adam", "sgd"] = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float = 1.0  # the largest global gradient norm; 0 for no limit
    lr_ratio: float = 1.0  # LoRA+
    head_lr_ratio: float = 1.0  # of a score head
    bias_correction: bool = True


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule, equal to that of transformers."""

    kind: Literal["cosine", "linear", "constant"]
    peak: float
    steps: int
    warmup: int
    min_ratio: float = 0.0  # of the peak, to which the rate decays

    def rate(self, step: int) -> float:
        """Return the rate of a step, counted from 1. A warm-up starts from zero."""
        done = step - 1
        if done < self.warmup:
            return self.peak * done / self.warmup
        progress = (done - self.warmup) / (self.steps - self.warmup)
        shares = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1,
        }
        return self.peak * (self.min_ratio + (1 - self.min_ratio) * shares[self.kind])


class Optimizer(ABC):
    """An update rule, with its state in flat buffers that are shaped like the weights'."""

    def __init__(self, settings: OptimizerSettings, state: dict[str, Tensor], decay: Operand):
        self.settings, self.state, self.decay = settings, state, decay

    def scalars(self, step: int) -> list[float]:
        """Return the inputs of `direction` that depend on the step, which counts from 1."""
        return []

    @abstractmethod
    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        """Trace the update to subtract from the weights, per unit of learning rate."""


def rate_ratios(settings: OptimizerSettings, weights: TrainableWeights) -> Operand:
    """Return each weight's factor on the rate. LoRA+ raises B's and, as in PEFT, any vector's."""

    def ratio(name: str) -> float:
        if in_head(name):
            return settings.head_lr_ratio
        is_vector = len(weights.slots[name].shape) == 1
        return settings.lr_ratio if is_vector or name.endswith((B_SUFFIX, EMBEDDING_B)) else 1

    return weights.for_each_weight(ratio)


def decays(settings: OptimizerSettings, weights: TrainableWeights) -> Operand:
    """Return each weight's decay. As in transformers, norms and biases have none."""

    def decay(name: str) -> float:
        is_exempt = len(weights.slots[name].shape) == 1 and not name.endswith(MAGNITUDE)
        return 0 if is_exempt else settings.weight_decay

    return weights.for_each_weight(decay)


class Adam(Optimizer):
    """Adam or AdamW, as in PyTorch."""

    def scalars(self, step: int) -> list[float]:
        is_corrected = self.settings.bias_correction
        return [1 / (1 - beta**step) if is_corrected else 1.0 for beta in self.settings.betas]

    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        (beta1, beta2), decaying = self.settings.betas, self.settings.weight_decay > 0
        mean, square = self.state["mean"], self.state["square"]
        decoupled = self.settings.name == "adamw"
        if decaying and not decoupled:
            gradient = gradient + self.decay * weights
        mean.assign(beta1 * mean + (1 - beta1) * gradient)
        square.assign(beta2 * square + (1 - beta2) * gradient * gradient)
        direction = mean * scalars[0] / (sqrt(square * scalars[1]) + self.settings.eps)
        return direction + self.decay * weights if decaying and decoupled else direction


class Sgd(Optimizer):
    """Stochastic gradient descent with momentum, as in PyTorch."""

    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        if self.settings.weight_decay:
            gradient = gradient + self.decay * weights
        if (velocity := self.state.get("velocity")) is None:
            return gradient
        velocity.assign(self.settings.momentum * velocity + gradient)
        return velocity


def make_optimizer(
    settings: OptimizerSettings, new_buffer: Callable[[], Tensor], decay: Operand
) -> Optimizer:
    if settings.name == "sgd":
        return Sgd(settings, {"velocity": new_buffer()} if settings.momentum else {}, decay)
    return Adam(settings, {"mean": new_buffer(), "square": new_buffer()}, decay)


def clip_factor(norm: float, limit: float) -> float:
    """Return the factor that clips a gradient's norm to `limit`, as PyTorch does."""
    return min(1.0, limit / (norm + CLIP_EPS)) if limit else 1.0
