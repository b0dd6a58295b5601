"""Elementwise ops with broadcasting, and `Map`, the fused kernel that they are compiled into."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from engine.graph import dtypes, tape
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import Shape, Spec, broadcast_shapes
from engine.graph.tensor import Gradients, Layout, Node, Op, Operand, Tensor
from engine.ops.constants import constant
from engine.ops.public import public
from engine.ops.views import unbroadcast


class Function(NamedTuple):
    """A scalar function: its NumPy form, its source for the kernel printer, and its gradient."""

    numpy: Callable[..., Any]
    source: str
    gradient: Callable[..., Gradients] | None = None  # (grad, result, *operands); None: a predicate
    takes: Literal["anything", "numbers", "reals", "booleans"] = "anything"  # see `_unify`


NOISE_RANGE = 1 << 24
ERFC_SLOPE = -2 / math.sqrt(math.pi)  # at 0
MAX_UNROLLED_POWER = 4  # a float to an integer power up to this one is computed by multiplying

_erfc = np.vectorize(math.erfc, [float])


def _noise(*words: Any) -> Any:
    """Hash three integers to one below NOISE_RANGE. Each round is MurmurHash3's finalizer."""
    bits: Any = np.uint32(0)
    for word in words:
        bits = bits ^ np.asarray(word).astype(np.uint32) * np.uint32(0x9E3779B9)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits >> 8


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _power_gradient(grad: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    by_base, by_exponent = where(b == 0, 0, b * a ** (b - 1)), where(a == 0, 0, y * log(a))
    return [grad * by_base, grad * by_exponent]


def _where_gradient(grad: Tensor, y: Tensor, mask: Tensor, *_: Tensor) -> Gradients:
    return [None, where(mask, grad, 0), where(mask, 0, grad)]


FUNCTIONS = {
    "cast": Function(lambda x: x, "{0}", lambda g, y, x: [g]),
    "negate": Function(np.negative, "-{0}", lambda g, y, x: [-g], "numbers"),
    "abs": Function(np.abs, "abs({0})", lambda g, y, x: [g * _sign(x)], "numbers"),
    "add": Function(np.add, "{0} + {1}", lambda g, y, a, b: [g, g]),
    "subtract": Function(np.subtract, "{0} - {1}", lambda g, y, a, b: [g, -g], "numbers"),
    "multiply": Function(np.multiply, "{0} * {1}", lambda g, y, a, b: [g * b, g * a]),
    "divide": Function(np.divide, "{0} / {1}", lambda g, y, a, b: [g / b, -g * y / b], "reals"),
    "power": Function(np.power, "pow({0}, {1})", _power_gradient, "reals"),
    "expm1": Function(np.expm1, "expm1({0})", lambda g, y, x: [g * (y + 1)], "reals"),
    "log1p": Function(np.log1p, "log1p({0})", lambda g, y, x: [g / (x + 1)], "reals"),
    "tanh": Function(np.tanh, "tanh({0})", lambda g, y, x: [g * (1 - y * y)], "reals"),
    "erfc": Function(
        _erfc, "erfc({0})", lambda g, y, x: [g * ERFC_SLOPE * apply("exp", -x * x)], "reals"
    ),
    "exp": Function(np.exp, "exp({0})", lambda g, y, x: [g * y], "reals"),
    "log": Function(np.log, "log({0})", lambda g, y, x: [g / x], "reals"),
    "sqrt": Function(np.sqrt, "sqrt({0})", lambda g, y, x: [g / (2 * y)], "reals"),
    "sin": Function(np.sin, "sin({0})", lambda g, y, x: [g * apply("cos", x)], "reals"),
    "cos": Function(np.cos, "cos({0})", lambda g, y, x: [-g * apply("sin", x)], "reals"),
    "less": Function(np.less, "{0} < {1}"),
    "less_equal": Function(np.less_equal, "{0} <= {1}"),
    "equal": Function(np.equal, "{0} == {1}"),
    "both": Function(np.logical_and, "{0} & {1}", takes="booleans"),
    "either": Function(np.logical_or, "{0} | {1}", takes="booleans"),
    "invert": Function(np.logical_not, "{0} == 0", takes="booleans"),
    "noise": Function(_noise, "noise({0}, {1}, {2})", lambda *_: [None] * 3),
    "where": Function(np.where, "choose({0}, {1}, {2})", _where_gradient),
}


def exactly(function: str, operands: Sequence[Any], dtype: DType) -> HostArray:
    """Evaluate a scalar function on the host, with floats in float64. Only a cast rounds."""
    if function == "cast":
        value = np.asarray(operands[0]).astype(dtype)
    else:
        value = FUNCTIONS[function].numpy(*operands)
    return np.asarray(value).astype(dtypes.exact(dtype), copy=False)


class Elementwise(Op):
    """One of the scalar `FUNCTIONS`, applied to operands that are broadcast together."""

    function: str = field(repr=False)
    dtype: DType = field(repr=False)

    layout = Layout.ANY

    @property
    def kind(self) -> str:
        return self.function

    def infer(self, *operands: Tensor) -> Sequence[Spec]:
        return [Spec(broadcast_shapes(*(x.shape for x in operands)), self.dtype)]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        rule = FUNCTIONS[self.function].gradient
        assert rule is not None  # a predicate's result requires no gradient
        return [
            None if g is None or not x.requires_grad else unbroadcast(g, x.shape).to(x.dtype)
            for x, g in zip(node.inputs, rule(grad, *node.outputs, *node.inputs), strict=True)
        ]


class Step(NamedTuple):
    """One instruction of a `Map`. Values are numbered: first the inputs, then steps' results."""

    function: str  # a key of FUNCTIONS, "constant" or "index"
    operands: tuple[int, ...]
    dtype: DType
    literal: str = ""


class Map(Op):
    """Elementwise ops fused into one pass over memory. 16-bit values round when cast or stored."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    shape: Shape

    layout = Layout.ANY

    @staticmethod
    def copying(spec: Spec) -> "Map":
        return Map((Step("cast", (0,), spec.dtype),), (1,), spec.shape)

    @property
    def attributes(self) -> dict[str, str]:
        return {"steps": " ".join(step.literal or step.function for step in self.steps)}

    def infer(self, *inputs: Tensor) -> Sequence[Spec]:
        return [Spec(self.shape, self.steps[value - len(inputs)].dtype) for value in self.results]

    def types_used(self, inputs: Iterable[DType]) -> set[DType]:
        return {*inputs, *(step.dtype for step in self.steps)}


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    return x if x.dtype == dtype else Elementwise("cast", dtypes.supported(dtype))(x)[0]


def as_float(x: Tensor) -> Tensor:
    return x if x.dtype in dtypes.FLOATS else cast(x, dtypes.float32)


def wide(x: Tensor) -> Tensor:
    """Cast to the dtype to compute in: float32, unless `x` is float64."""
    return cast(x, dtypes.promote(x.dtype, dtypes.float32))


def rounded(x: Tensor) -> Tensor:
    """Round `x` to its dtype as a store to memory would, even within a fused map."""
    return Elementwise("cast", x.dtype)(x)[0] if x.dtype in dtypes.HALVES else x


def detach(x: Tensor) -> Tensor:
    """Return a copy of `x` through which no gradient flows."""
    with tape.no_grad():
        return Elementwise("cast", x.dtype)(x)[0]


def _unify(operands: Sequence[Operand], takes: str = "anything") -> list[Tensor]:
    """Convert operands to tensors of one dtype. A Python number takes the tensors' if it can."""
    dtype = dtypes.promote(dtypes.boolean, *(x.dtype for x in operands if isinstance(x, Tensor)))
    numbers = [x for x in operands if not isinstance(x, Tensor)]
    if wrong := [x for x in numbers if not isinstance(x, int | float | np.number | np.bool_)]:
        raise TypeError(f"expected a tensor or a number, not {type(wrong[0]).__name__}")
    if takes == "booleans":
        if dtype != dtypes.boolean:
            raise TypeError(f"&, | and ~ take booleans, not {dtype}")
    elif dtype not in dtypes.FLOATS:
        if takes == "reals" or any(isinstance(x, float | np.floating) for x in numbers):
            dtype = dtypes.float32
        elif numbers or (takes == "numbers" and dtype == dtypes.boolean):
            are_small = all(abs(int(x)) < 2**31 for x in numbers)
            dtype = dtypes.promote(dtype, dtypes.int32 if are_small else dtypes.int64)
    return [cast(x, dtype) if isinstance(x, Tensor) else constant(x, dtype) for x in operands]


def apply(name: str, *operands: Operand) -> Tensor:
    """Apply the scalar function `FUNCTIONS[name]` elementwise."""
    function = FUNCTIONS[name]
    tensors = _unify(operands, function.takes)
    dtype = dtypes.boolean if function.gradient is None else tensors[0].dtype
    return Elementwise(name, dtype)(*tensors)[0]


@public
def power(base: Operand, exponent: Operand) -> Tensor:
    if isinstance(base, Tensor) and isinstance(exponent, int | np.integer):
        is_real = base.dtype in dtypes.FLOATS
        if exponent == 0 and not is_real:
            return base * 0 + 1
        if exponent > 0 and not (is_real and exponent > MAX_UNROLLED_POWER):
            if exponent == 1:
                return base
            even = power(base * base, int(exponent) // 2)
            return base * even if exponent % 2 else even
    return apply("power", base, exponent)


@public
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """Select `input` where `condition` holds, and `other` elsewhere."""
    a, b = _unify([input, other])
    return Elementwise("where", a.dtype)(cast(condition, dtypes.boolean), a, b)[0]


@public
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("clamp() needs min or max")
    raised = input if min is None else where(input < min, min, input)
    return raised if max is None else where(raised > max, max, raised)


@public
def exp(input: Tensor) -> Tensor:
    return apply("exp", input)


@public
def log(input: Tensor) -> Tensor:
    return apply("log", input)


@public
def sqrt(input: Tensor) -> Tensor:
    return apply("sqrt", input)


@public
def sin(input: Tensor) -> Tensor:
    return apply("sin", input)


@public
def cos(input: Tensor) -> Tensor:
    return apply("cos", input)
