"""Tensors, and the nodes and ops that link them into a graph."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar, TypeAlias

from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import Shape, ShapeError, Sizes, Spec, concrete
from engine.graph.tape import Scope

Gradients: TypeAlias = "Sequence[Tensor | None]"
Operand: TypeAlias = "Tensor | float"

# What a tensor's operators and methods call. `engine.ops` fills it, as it is built on this module.
METHODS: dict[str, Callable[..., Tensor]] = {}


class Tensor:
    """A value in a graph: the output of `node`, or a leaf. Eager tensors and state hold `data`."""

    __slots__ = ("data", "dtype", "grad", "node", "requires_grad", "shape")
    __array_ufunc__ = None  # so that `numpy_scalar * tensor` comes here

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        *,
        node: Node | None = None,
        data: Array | None = None,
        requires_grad: bool = False,
    ):
        self.shape = shape
        self.dtype = dtype
        self.node = node
        self.data = data
        self.requires_grad = requires_grad
        self.grad: Tensor | None = None

    def __repr__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value; use ops.where, or .numpy() outside a trace")

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def producer(self) -> Node | None:
        """The node that has yet to run for this tensor to exist."""
        return self.node if self.data is None else None

    def numpy(self) -> HostArray:
        """A copy of the values on the host."""
        if self.data is None:
            raise RuntimeError("a tensor that is being traced has no values")
        return self.data.memory.device.read(self.data)

    def assign(self, value: Tensor) -> None:
        """Have this tensor hold `value` once the traced program has run."""
        recorded = tape.assignments.get()
        if recorded is None:
            raise RuntimeError("assign() only works inside a trace")
        if value.spec != self.spec:
            raise ShapeError(f"cannot assign {value} to {self}")
        recorded[self] = value

    def backward(self) -> None:
        """Add this scalar's gradient to `.grad` of every leaf that requires one."""
        METHODS["backward"](self)

    def __add__(self, other: Operand) -> Tensor:
        return METHODS["add"](self, other)

    def __radd__(self, other: float) -> Tensor:
        return METHODS["add"](other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return METHODS["subtract"](self, other)

    def __rsub__(self, other: float) -> Tensor:
        return METHODS["subtract"](other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return METHODS["multiply"](self, other)

    def __rmul__(self, other: float) -> Tensor:
        return METHODS["multiply"](other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return METHODS["divide"](self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return METHODS["divide"](other, self)

    def __neg__(self) -> Tensor:
        return METHODS["negate"](self)

    def __lt__(self, other: Operand) -> Tensor:
        return METHODS["less"](self, other)

    def __le__(self, other: Operand) -> Tensor:
        return METHODS["less_equal"](self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return METHODS["less"](other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return METHODS["less_equal"](other, self)

    def __and__(self, other: Tensor) -> Tensor:
        return METHODS["both"](self, other)

    def __matmul__(self, other: Tensor) -> Tensor:
        return METHODS["matmul"](self, other)

    @property
    def mT(self) -> Tensor:  # noqa: N802 (the array API's name)
        """The last two axes swapped."""
        return METHODS["transpose"](self)

    def to(self, dtype: DType) -> Tensor:
        return METHODS["cast"](self, dtype)

    def reshape(self, *shape: int | str) -> Tensor:
        return METHODS["reshape"](self, shape)

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return METHODS["sum"](self, dim, keepdim)


class Node:
    """One application of an op. `order` is its place on the tape."""

    __slots__ = ("inputs", "op", "order", "outputs", "scope")
    clock: ClassVar[itertools.count[int]] = itertools.count()

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Tensor],
        specs: Sequence[Spec | Tensor],
        scope: Scope | None = None,
    ):
        self.op = op
        self.inputs = tuple(inputs)
        self.outputs = tuple([Tensor(x.shape, x.dtype, node=self) for x in specs])
        self.order = next(self.clock)
        self.scope = scope or tape.scope.get()


class Layout(Enum):
    """How an op needs its operands to lie in memory. Others are copied for it."""

    ANY = auto()
    MATRIX = auto()  # one of the last two axes is contiguous
    ROWS = auto()  # the last axis is contiguous
    DENSE = auto()  # row-major without gaps


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


@dataclass(frozen=True)
class Op:
    """An operation. A subclass's fields are its attributes, so equal ops compute the same."""

    layout: ClassVar[Layout] = Layout.ROWS
    in_place: ClassVar[bool] = False  # its kernel turns the first input into the output

    @property
    def kind(self) -> str:
        """Its name for users: the class's, in snake case."""
        return _snake_case(type(self).__name__)

    def infer(self, *inputs: Any, **_: Any) -> Sequence[Spec]:
        """The outputs' shapes and types, or a ShapeError."""
        raise NotImplementedError

    def gradient(self, node: Node, *grads: Any, **_: Any) -> Gradients:
        """The inputs' gradients, written in ops, from the outputs' (None for an unused output)."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient")

    def expand(self, *inputs: Any, **_: Any) -> Sequence[Tensor]:
        """The outputs in simpler ops, for a back end with no kernel. A primitive has none."""
        raise NotImplementedError(f"this device has no kernel for {self} on {list(inputs)}")

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return sum(math.prod(concrete(x.shape, sizes)) for x in outputs)

    def shortcut(self, node: Node) -> tuple[Op, tuple[Tensor, ...]] | None:
        """An op and its inputs that give the first output from the others, which need less kept."""
        return None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        try:
            outputs = Node(self, inputs, self.infer(*inputs)).outputs
        except ShapeError as error:
            raise ShapeError(f"{self} on {list(inputs)}: {error}") from None
        tracked = tape.differentiating.get() and any(x.requires_grad for x in inputs)
        # Constants have no device, so they wait for the first op that joins them with data.
        if not tape.is_tracing() and any(x.data is not None for x in inputs):
            tape.realize(outputs)
        for output in outputs:
            output.requires_grad = tracked and output.dtype in dtypes.FLOATS
            if output.data is not None and not output.requires_grad:
                output.node = None
        return outputs
