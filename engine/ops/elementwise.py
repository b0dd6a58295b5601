"""Functions of one element of each operand, with broadcasting, and the fused map they become."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from engine.graph import dtypes, tape
from engine.graph.dtypes import DType
from engine.graph.shapes import Shape, Spec, broadcast_shapes
from engine.graph.tensor import Gradients, Layout, Node, Op, Operand, Tensor
from engine.ops.constants import constant
from engine.ops.views import unbroadcast


class Function(NamedTuple):
    """A scalar function: in NumPy, as source for the kernel printer, and differentiated."""

    numpy: Callable[..., Any]
    source: str
    gradient: Callable[..., Gradients] | None = None  # (grad, result, *operands); None: a predicate
    real: bool = False  # integers are converted to floats first


NOISE_RANGE = 1 << 24


def _noise(*words: Any) -> Any:
    """A hash of three integers, below NOISE_RANGE. Each round is MurmurHash3's finaliser."""
    bits: Any = np.uint32(0)
    for word in words:
        bits = bits ^ np.asarray(word).astype(np.uint32) * np.uint32(0x9E3779B9)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits >> 8


FUNCTIONS = {
    "cast": Function(lambda x: x, "{0}", lambda g, y, x: [g]),
    "negate": Function(np.negative, "-{0}", lambda g, y, x: [-g]),
    "add": Function(np.add, "{0} + {1}", lambda g, y, a, b: [g, g]),
    "subtract": Function(np.subtract, "{0} - {1}", lambda g, y, a, b: [g, -g]),
    "multiply": Function(np.multiply, "{0} * {1}", lambda g, y, a, b: [g * b, g * a]),
    "divide": Function(np.divide, "{0} / {1}", lambda g, y, a, b: [g / b, -g * y / b], real=True),
    "exp": Function(np.exp, "exp({0})", lambda g, y, x: [g * y], real=True),
    "log": Function(np.log, "log({0})", lambda g, y, x: [g / x], real=True),
    "sqrt": Function(np.sqrt, "sqrt({0})", lambda g, y, x: [g / (2 * y)], real=True),
    "sin": Function(np.sin, "sin({0})", lambda g, y, x: [g * cos(x)], real=True),
    "cos": Function(np.cos, "cos({0})", lambda g, y, x: [-g * sin(x)], real=True),
    "less": Function(np.less, "{0} < {1}"),
    "less_equal": Function(np.less_equal, "{0} <= {1}"),
    "equal": Function(np.equal, "{0} == {1}"),
    "both": Function(np.logical_and, "{0} & {1}"),
    "noise": Function(_noise, "noise({0}, {1}, {2})", lambda *_: [None] * 3),
    "where": Function(
        np.where,
        "choose({0}, {1}, {2})",
        lambda g, y, mask, a, b: [None, where(mask, g, 0), where(mask, 0, g)],
    ),
}


@dataclass(frozen=True)
class Elementwise(Op):
    function: str
    dtype: DType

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
    """One line of a fused map. Values are numbered: the inputs first, then each step's result."""

    function: str  # a key of FUNCTIONS, "constant" or "index"
    operands: tuple[int, ...]
    dtype: DType
    literal: str = ""


@dataclass(frozen=True)
class Map(Op):
    """Elementwise ops fused into one pass over memory. 16-bit values round when cast or stored."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    shape: Shape

    layout = Layout.ANY

    def infer(self, *inputs: Tensor) -> Sequence[Spec]:
        return [Spec(self.shape, self.steps[value - len(inputs)].dtype) for value in self.results]

    def types_used(self, inputs: Iterable[DType]) -> set[DType]:
        return {*inputs, *(step.dtype for step in self.steps)}


def cast(x: Tensor, dtype: DType) -> Tensor:
    dtype = np.dtype(dtype)
    return x if x.dtype == dtype else Elementwise("cast", dtype)(x)[0]


def rounded(x: Tensor) -> Tensor:
    """`x` as it would be read back from memory, even within a fused map."""
    return Elementwise("cast", x.dtype)(x)[0] if x.dtype in dtypes.HALVES else x


def detached(x: Tensor) -> Tensor:
    """The same values, through which no gradient flows."""
    with tape.no_grad():
        return Elementwise("cast", x.dtype)(x)[0]


def _unify(operands: Sequence[Operand], real: bool = False) -> list[Tensor]:
    """The operands as tensors of one type. A Python number takes the tensors' type if it can."""
    dtype = dtypes.promote(dtypes.boolean, *(x.dtype for x in operands if isinstance(x, Tensor)))
    numbers = [x for x in operands if not isinstance(x, Tensor)]
    if dtype not in dtypes.FLOATS:
        if real or not all(isinstance(x, int | np.integer) for x in numbers):
            dtype = dtypes.float32
        elif numbers:
            dtype = dtypes.promote(dtype, dtypes.int32)
    return [cast(x, dtype) if isinstance(x, Tensor) else constant(x, dtype) for x in operands]


def apply(name: str, *operands: Operand) -> Tensor:
    function = FUNCTIONS[name]
    tensors = _unify(operands, function.real)
    dtype = dtypes.boolean if function.gradient is None else tensors[0].dtype
    return Elementwise(name, dtype)(*tensors)[0]


def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    a, b = _unify([input, other])
    return Elementwise("where", a.dtype)(cast(condition, dtypes.boolean), a, b)[0]


def equal(a: Operand, b: Operand) -> Tensor:
    return apply("equal", a, b)


def exp(input: Tensor) -> Tensor:
    return apply("exp", input)


def log(input: Tensor) -> Tensor:
    return apply("log", input)


def sqrt(input: Tensor) -> Tensor:
    return apply("sqrt", input)


def sin(input: Tensor) -> Tensor:
    return apply("sin", input)


def cos(input: Tensor) -> Tensor:
    return apply("cos", input)
