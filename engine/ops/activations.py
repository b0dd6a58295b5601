"""Activations. They always expand and fuse; being ops lets their gradients keep only the inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.dtypes import promote
from engine.graph.shapes import Spec, broadcast_shapes, require
from engine.graph.tensor import Gradients, Node, Op, Operand, Tensor
from engine.ops.elementwise import apply, as_float, clamp, exp, log, where, wide
from engine.ops.public import one_of, public
from engine.ops.reduce import below_top
from engine.ops.views import broadcast, halves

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
class Curve(Op):
    """A function of one value, which is computed, like its slope, in 32 bits or more."""

    def value(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def slope(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def infer(self, x: Tensor) -> Sequence[Spec]:
        return [x.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [(grad * self.slope(wide(*node.inputs))).to(grad.dtype)]

    def expand(self, x: Tensor) -> Sequence[Tensor]:
        return [self.value(wide(x)).to(x.dtype)]


@dataclass(frozen=True)
class Elu(Curve):
    alpha: float

    def value(self, x: Tensor) -> Tensor:
        return where(x > 0, x, self.alpha * apply("expm1", x))

    def slope(self, x: Tensor) -> Tensor:
        return where(x > 0, 1, self.alpha * exp(x))


@dataclass(frozen=True)
class Gelu(Curve):
    def share(self, x: Tensor) -> Tensor:
        return apply("erfc", x * -math.sqrt(0.5)) / 2

    def value(self, x: Tensor) -> Tensor:
        return x * self.share(x)

    def slope(self, x: Tensor) -> Tensor:
        return self.share(x) + x * exp(-x * x / 2) / math.sqrt(2 * math.pi)


@dataclass(frozen=True)
class Softplus(Curve):
    beta: float
    threshold: float

    def value(self, x: Tensor) -> Tensor:
        z = self.beta * x
        smooth = clamp(z, min=0) + apply("log1p", exp(-abs(z)))
        return where(z > self.threshold, x, smooth / self.beta)

    def slope(self, x: Tensor) -> Tensor:
        return where(self.beta * x > self.threshold, 1, sigmoid(self.beta * x))


@dataclass(frozen=True)
class Mish(Curve):
    def value(self, x: Tensor) -> Tensor:
        return x * tanh(softplus(x))

    def slope(self, x: Tensor) -> Tensor:
        share = tanh(softplus(x))
        return share + x * sigmoid(x) * (1 - share * share)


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


@public
def relu(input: Tensor) -> Tensor:
    return where(input <= 0, 0, input)


@public
def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    return where(input > 0, input, input * negative_slope)


@public
def elu(input: Tensor, alpha: float = 1.0) -> Tensor:
    return Elu(alpha)(as_float(input))[0]


@public
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    one_of("approximation", approximate, "none", "tanh")
    if approximate == "tanh":
        return Geglu()(wide(input))[0].to(as_float(input).dtype)
    return Gelu()(as_float(input))[0]


@public
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return Softplus(beta, threshold)(as_float(input))[0]


@public
def mish(input: Tensor) -> Tensor:
    return Mish()(as_float(input))[0]


@public
def tanh(input: Tensor) -> Tensor:
    return apply("tanh", input)


@public
def sigmoid(input: Tensor) -> Tensor:
    return Sigmoid()(as_float(input))[0]


@public
def silu(input: Tensor) -> Tensor:
    return input * sigmoid(input)


@public
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up."""
    shape, dtype = broadcast_shapes(gate.shape, up.shape), promote(as_float(gate).dtype, up.dtype)
    return Swiglu()(*(broadcast(x.to(dtype), shape) for x in (gate, up)))[0]


@public
def silu_mul(input: Tensor) -> Tensor:
    """`swiglu` of the two halves of the last axis."""
    return swiglu(*halves(input))


def _shifted(x: Tensor, dim: int | None) -> tuple[Tensor, int]:
    if dim is None:  # PyTorch's rule
        dim = 0 if x.ndim in (0, 1, 3) else 1
    return below_top(wide(x), dim)[0], dim


@public
def softmax(input: Tensor, dim: int | None = None) -> Tensor:
    shifted, dim = _shifted(input, dim)
    weights = exp(shifted)
    return (weights / weights.sum(dim, keepdim=True)).to(as_float(input).dtype)


@public
def log_softmax(input: Tensor, dim: int | None = None) -> Tensor:
    shifted, dim = _shifted(input, dim)
    return (shifted - log(exp(shifted).sum(dim, keepdim=True))).to(as_float(input).dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """cap tanh(x / cap), or x where `cap` is 0."""
    return cap * (2 * sigmoid(x * (2 / cap)) - 1) if cap else x


def through_cap(grad: Tensor, capped: Tensor, cap: float) -> Tensor:
    """The gradient for `soft_cap`'s input."""
    return grad * (1 - capped * capped / cap**2) if cap else grad
