"""Activations. They always expand and fuse; being ops lets their gradients keep only the inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.shapes import Spec, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.elementwise import exp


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
    def infer(self, gate: Tensor, up: Tensor) -> Sequence[Spec]:
        require(gate.spec == up.spec, "gate and up differ")
        return [gate.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        gate, up = node.inputs
        opening = sigmoid(gate)
        passed = grad * opening
        return [passed * up * (1 + gate * (1 - opening)), passed * gate]

    def expand(self, gate: Tensor, up: Tensor) -> Sequence[Tensor]:
        return [silu(gate) * up]


def sigmoid(input: Tensor) -> Tensor:
    return Sigmoid()(input)[0]


def silu(input: Tensor) -> Tensor:
    return input * sigmoid(input)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    return Swiglu()(gate, up)[0]
