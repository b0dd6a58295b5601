"""Optimizers, written in ops on flat buffers, so that each update fuses into one kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from engine.graph.tensor import Operand, Tensor
from engine.nn.lora import B_SUFFIX, EMBEDDING_B, MAGNITUDE
from engine.nn.storage import TrainableWeights
from engine.ops.elementwise import sqrt

CLIP_EPS = 1e-6


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float = 1.0  # the largest global gradient norm; 0 for no limit
    lr_ratio: float = 1.0  # LoRA+


class Optimizer(Protocol):
    state: dict[str, Tensor]

    def scalars(self, step: int) -> list[float]:
        """What `direction` needs to know at this step, counted from 1."""

    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        """In a trace: what to subtract from the weights, per unit of learning rate."""


def rate_ratios(settings: OptimizerSettings, weights: TrainableWeights) -> Operand:
    """LoRA+ hastens B and, as PEFT has it, any vector."""

    def ratio(name: str) -> float:
        is_vector = len(weights.slots[name].shape) == 1
        return settings.lr_ratio if is_vector or name.endswith((B_SUFFIX, EMBEDDING_B)) else 1

    return weights.for_each_weight(ratio)


def decays(settings: OptimizerSettings, weights: TrainableWeights) -> Operand:
    """As in transformers, norms and biases have none."""

    def decay(name: str) -> float:
        is_exempt = len(weights.slots[name].shape) == 1 and not name.endswith(MAGNITUDE)
        return 0 if is_exempt else settings.weight_decay

    return weights.for_each_weight(decay)


class Adam:
    def __init__(
        self, settings: OptimizerSettings, new_buffer: Callable[[], Tensor], decay: Operand
    ):
        self.settings, self.decay = settings, decay
        self.mean, self.square = new_buffer(), new_buffer()
        self.state = {"mean": self.mean, "square": self.square}

    def scalars(self, step: int) -> list[float]:
        return [1 / (1 - beta**step) for beta in self.settings.betas]

    def direction(self, weights: Tensor, gradient: Tensor, *scalars: Tensor) -> Tensor:
        (beta1, beta2), decaying = self.settings.betas, self.settings.weight_decay > 0
        decoupled = self.settings.name == "adamw"
        if decaying and not decoupled:
            gradient = gradient + self.decay * weights
        self.mean.assign(beta1 * self.mean + (1 - beta1) * gradient)
        self.square.assign(beta2 * self.square + (1 - beta2) * gradient * gradient)
        direction = self.mean * scalars[0] / (sqrt(self.square * scalars[1]) + self.settings.eps)
        return direction + self.decay * weights if decaying and decoupled else direction


class Sgd:
    def __init__(
        self, settings: OptimizerSettings, new_buffer: Callable[[], Tensor], decay: Operand
    ):
        self.settings, self.decay = settings, decay
        self.state = {"velocity": new_buffer()} if settings.momentum else {}

    def scalars(self, step: int) -> list[float]:
        return []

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
    return (Sgd if settings.name == "sgd" else Adam)(settings, new_buffer, decay)


def clip_factor(norm: float, limit: float) -> float:
    """What scales a gradient down to the norm `limit`, as PyTorch does it."""
    return min(1.0, limit / (norm + CLIP_EPS)) if limit else 1.0
