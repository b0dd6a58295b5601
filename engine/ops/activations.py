"""Activation functions. They expand and fuse, but are ops so that gradients keep only inputs."""

import math
from collections.abc import Sequence

from engine.graph.dtypes import promote
from engine.graph.shapes import Spec, broadcast_shapes, require
from engine.graph.tensor import Gradients, Node, Op, Operand, Tensor
from engine.ops.elementwise import apply, as_float, clamp, exp, log, where, wide
from engine.ops.public import check_choice, public
from engine.ops.reduce import subtract_max
from engine.ops.views import broadcast, halves

GELU_SCALE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


class Sigmoid(Op):
    """The logistic function, whose gradient is computed from its output."""

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        (y,) = node.outputs
        return [grad * y * (1 - y)]

    def expand(self, x: Tensor) -> Sequence[Tensor]:
        return [1 / (1 + exp(-x))]


class Activation(Op):
    """An elementwise activation whose value and derivative are computed in 32 bits or more."""

    def value(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def derivative(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [(grad * self.derivative(wide(*node.inputs))).to(grad.dtype)]

    def expand(self, x: Tensor) -> Sequence[Tensor]:
        return [self.value(wide(x)).to(x.dtype)]


class Elu(Activation):
    """The exponential linear unit."""

    alpha: float

    def value(self, x: Tensor) -> Tensor:
        return where(x > 0, x, self.alpha * apply("expm1", x))

    def derivative(self, x: Tensor) -> Tensor:
        return where(x > 0, 1, self.alpha * exp(x))


class Gelu(Activation):
    """The exact GELU: x times the standard normal CDF of x."""

    def cdf(self, x: Tensor) -> Tensor:
        return apply("erfc", x * -math.sqrt(0.5)) / 2

    def value(self, x: Tensor) -> Tensor:
        return x * self.cdf(x)

    def derivative(self, x: Tensor) -> Tensor:
        return self.cdf(x) + x * exp(-x * x / 2) / math.sqrt(2 * math.pi)


class Softplus(Activation):
    """The function log(1 + exp(beta x)) / beta, which is taken as x above the threshold."""

    beta: float
    threshold: float

    def value(self, x: Tensor) -> Tensor:
        z = self.beta * x
        smooth = clamp(z, min=0) + apply("log1p", exp(-abs(z)))
        return where(z > self.threshold, x, smooth / self.beta)

    def derivative(self, x: Tensor) -> Tensor:
        return where(self.beta * x > self.threshold, 1, sigmoid(self.beta * x))


class Mish(Activation):
    """The function x tanh(softplus(x))."""

    def value(self, x: Tensor) -> Tensor:
        return x * tanh(softplus(x))

    def derivative(self, x: Tensor) -> Tensor:
        gate = tanh(softplus(x))
        return gate + x * sigmoid(x) * (1 - gate * gate)


class Swiglu(Op):
    """The gated activation x sigmoid(sigmoid_input(x)), times `up` if that is given."""

    def sigmoid_input(self, x: Tensor) -> tuple[Tensor, Operand]:
        """Return the sigmoid's argument and its derivative with respect to x."""
        return x, 1

    def infer(self, x: Tensor, up: Tensor | None = None) -> Sequence[Spec]:
        require(up is None or x.spec == up.spec, "gate and up differ")
        return [x.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        x, *up = node.inputs
        z, dz = self.sigmoid_input(x)
        gate = sigmoid(z)
        gated = grad * gate
        dx = gated * (1 + x * (1 - gate) * dz)
        return [dx * up[0], gated * x] if up else [dx]

    def expand(self, x: Tensor, up: Tensor | None = None) -> Sequence[Tensor]:
        gated = x * sigmoid(self.sigmoid_input(x)[0])
        return [gated if up is None else gated * up]


class Geglu(Swiglu):
    """The gated activation with GELU's tanh form, using (1 + tanh(z)) / 2 = sigmoid(2 z)."""

    def sigmoid_input(self, x: Tensor) -> tuple[Tensor, Operand]:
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
    check_choice("approximation", approximate, "none", "tanh")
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
    """Return silu(gate) * up."""
    shape, dtype = broadcast_shapes(gate.shape, up.shape), promote(as_float(gate).dtype, up.dtype)
    return Swiglu()(*(broadcast(x.to(dtype), shape) for x in (gate, up)))[0]


@public
def silu_mul(input: Tensor) -> Tensor:
    """Return `swiglu` of the two halves of the last axis."""
    return swiglu(*halves(input))


def _shifted(x: Tensor, dim: int | None) -> tuple[Tensor, int]:
    if dim is None:  # PyTorch's rule
        dim = 0 if x.ndim in (0, 1, 3) else 1
    return subtract_max(wide(x), dim)[0], dim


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
    """Return cap * tanh(x / cap), or x itself if `cap` is 0."""
    return cap * (2 * sigmoid(x * (2 / cap)) - 1) if cap else x


def soft_cap_grad(grad: Tensor, capped: Tensor, cap: float) -> Tensor:
    """Return the gradient of `soft_cap`'s input, given its output and the output's gradient."""
    return grad * (1 - capped * capped / cap**2) if cap else grad
