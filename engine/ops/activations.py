"""Activations. They always expand and fuse; being ops lets their gradients keep only the inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.shapes import Spec, require
from engine.graph.tensor import Gradients, Node, Op, Operand, Tensor
from engine.ops.elementwise import exp

GELU_SCALE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True)
class Sigmoid(Op):
    def infer(self, x: Tensor) -> Sequence[Spec]:
        return [x.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        (y,) = node.outputs
        return [grad * y * (1 - y)]

    def expand(self, x: Tensor) -> Sequence[Tensor]:
        return [1 / (1 + exp(-x))]


@dataclass(frozen=True)
class Swiglu(Op):
    """x sigmoid(opening(x)), times `up` if there is one."""

    def opening(self, x: Tensor) -> tuple[Tensor, Operand]:
        """With its derivative."""
        return x, 1

    def infer(self, x: Tensor, up: Tensor | None = None) -> Sequence[Spec]:
        require(up is None or x.spec == up.spec, "gate and up differ")
        return [x.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        x, *up = node.inputs
        opening, slope = self.opening(x)
        share = sigmoid(opening)
        passed = grad * share
        dx = passed * (1 + x * (1 - share) * slope)
        return [dx * up[0], passed * x] if up else [dx]

    def expand(self, x: Tensor, up: Tensor | None = None) -> Sequence[Tensor]:
        passed = x * sigmoid(self.opening(x)[0])
        return [passed if up is None else passed * up]


@dataclass(frozen=True)
class Geglu(Swiglu):
    """The same with GELU's tanh form, as (1 + tanh(z)) / 2 is sigmoid(2 z)."""

    def opening(self, x: Tensor) -> tuple[Tensor, Operand]:
        cubic = GELU_CUBIC * x * x
        return GELU_SCALE * x * (1 + cubic), GELU_SCALE * (1 + 3 * cubic)


def sigmoid(input: Tensor) -> Tensor:
    return Sigmoid()(input)[0]


def silu(input: Tensor) -> Tensor:
    return input * sigmoid(input)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return Swiglu()(gate, up)[0]


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """cap tanh(x / cap), or x where `cap` is 0."""
    return cap * (2 * sigmoid(x * (2 / cap)) - 1) if cap else x


def through_cap(grad: Tensor, capped: Tensor, cap: float) -> Tensor:
    """The gradient for `soft_cap`'s input."""
    return grad * (1 - capped * capped / cap**2) if cap else grad
