"""Tensors, and the nodes and ops that link them into a graph."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar, TypeAlias, dataclass_transform

from numpy.typing import DTypeLike

from engine.graph import dtypes, tape
from engine.graph.array import Array
from engine.graph.dtypes import DType, HostArray
from engine.graph.shapes import Dim, Shape, ShapeError, Sizes, Spec, concrete
from engine.graph.tape import Scope

Dims: TypeAlias = int | Sequence[int] | None  # None: all of them

# The functions behind a tensor's operators and methods. `engine.ops`, a layer above, fills it in.
METHODS: dict[str, Callable[..., Tensor]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    if reflected:
        return lambda self, other: METHODS[name](other, self)
    return lambda self, other: METHODS[name](self, other)


def _augmented(name: str) -> Callable[[Tensor, Operand], Tensor]:
    def operate(self: Tensor, other: Operand) -> Tensor:
        """Apply the operator, in place for a weight under no_grad, as in `weight -= step`."""
        result = METHODS[name](self, other)
        if self.node is None and self.requires_grad and not tape.grad_enabled.get():
            return METHODS["assign"](self, result.to(self.dtype))
        return result

    return operate


class Tensor:
    """A value in a graph: the output of `node`, or a leaf. Eager tensors and state hold `data`."""

    __slots__ = ("_grad", "_requires_grad", "assigned_at", "data", "dtype", "node", "shape")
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
        self._requires_grad = requires_grad
        self.assigned_at = -1  # when `assign` last took effect, by the nodes' clock
        self._grad: Tensor | None = None

    @staticmethod
    def of(data: Array) -> Tensor:
        return Tensor(data.shape, data.dtype, data=data)

    def __repr__(self) -> str:
        if self.data is None:
            return str(self.spec)
        separator = "\n" if self.ndim > 1 else " "
        return f"{self.spec}{separator}{self.data.device.read(self.data)}"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value; use ops.where, or .item() outside a trace")

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle the tensor as a leaf with memory of its own."""
        values = self.numpy()
        assert self.data is not None
        return METHODS["tensor"], (values, self.requires_grad, self.data.device.name)

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if required and self.dtype not in dtypes.FLOATS:
            raise TypeError(f"only floats can require a gradient, not {self.dtype}")
        if self.data is not None and (trace := tape.trace.get()):
            trace.old_requires_grad.setdefault(self, self._requires_grad)
        self._requires_grad = required

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor is a leaf for autograd, so that backpropagation stops at it."""
        return self.node is None or not self.node.needs_grad

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def producer(self) -> Node | None:
        """The node that will compute this tensor, or None if it has data or is an input."""
        return self.node if self.data is None else None

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated for this leaf."""
        if (trace := tape.trace.get()) is None:
            return self._grad
        if self in trace.grads_set:
            return trace.grads_set[self]
        return trace.grads_read.setdefault(self, None if self._grad is None else Tensor(*self.spec))

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and grad.spec != self.spec:
            raise ShapeError("the shapes or types differ").of("grad", [self.spec, grad.spec])
        if trace := tape.trace.get():
            trace.grads_set[self] = grad
        else:
            self._grad = grad

    def numpy(self) -> HostArray:
        """Copy the values to the host, as a NumPy array."""
        if self.data is None and tape.lazy.get():
            tape.realize([self])
        if self.data is None or tape.is_tracing():
            raise RuntimeError("a compiled function's tensors have values only once it returns")
        return self.data.device.read(self.data)

    def item(self) -> Any:
        return self.numpy().item()

    def assign(self, value: Tensor) -> None:
        """Overwrite this tensor with `value`, in place. No gradient flows through the write."""
        METHODS["assign"](self, value)

    def backward(self, gradient: Tensor | None = None) -> None:
        """Accumulate gradients into the leaves' `.grad`. A scalar may leave out `gradient`."""
        METHODS["backward"](self, gradient)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__, __matmul__ = _operator("both"), _operator("either"), _operator("matmul")
    __hash__ = object.__hash__  # sets and dictionaries go by identity; lists cannot be searched

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else METHODS["equal"](self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else ~(self == other)

    __iadd__, __isub__ = _augmented("add"), _augmented("subtract")
    __imul__, __itruediv__ = _augmented("multiply"), _augmented("divide")

    def __invert__(self) -> Tensor:
        return METHODS["invert"](self)

    def __neg__(self) -> Tensor:
        return METHODS["negate"](self)

    def __abs__(self) -> Tensor:
        return METHODS["abs"](self)

    def __getitem__(self, key: Any) -> Tensor:
        return METHODS["index"](self, key if isinstance(key, tuple) else (key,))

    @property
    def mT(self) -> Tensor:  # noqa: N802 (the array API's name)
        """The tensor with its last two axes swapped."""
        return self.transpose(-2, -1)

    def detach(self) -> Tensor:
        return METHODS["detach"](self)

    def to(self, dtype: DTypeLike) -> Tensor:
        return METHODS["cast"](self, dtype)

    def reshape(self, *shape: Dim | Sequence[Dim]) -> Tensor:
        return METHODS["reshape"](self, _unpack_varargs(shape))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        return METHODS["flatten"](self, start_dim, end_dim)

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        return METHODS["permute"](self, *_unpack_varargs(dims))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return METHODS["transpose"](self, dim0, dim1)

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return METHODS["sum"](self, dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return METHODS["mean"](self, dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return METHODS["amax"](self, dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return METHODS["amin"](self, dim, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return METHODS["argmax"](self, dim, keepdim)


Gradients: TypeAlias = Sequence[Tensor | None]
Operand: TypeAlias = Tensor | float


def _unpack_varargs(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return (2, 3) for the arguments of both f(2, 3) and f((2, 3))."""
    is_one = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return tuple(arguments[0]) if is_one else arguments


class Node:
    """One application of an op. `order` is its place on the tape."""

    __slots__ = ("inputs", "needs_grad", "op", "order", "outputs", "scope")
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
        self.needs_grad: Sequence[bool] = ()  # for each input; empty if none required a gradient

    @property
    def kind(self) -> str:
        return self.op.kind

    @property
    def attributes(self) -> dict[str, Any]:
        return self.op.attributes

    @property
    def overwritten(self) -> dict[Tensor, Tensor]:
        """A map from each output that is computed in place to the input that it overwrites."""
        count = self.op.overwrites
        return dict(zip(self.outputs[:count], self.inputs, strict=False)) if count else {}


class Layout(Enum):
    """The memory layout that an op needs of its operands. Any that lacks it is copied first."""

    ANY = auto()
    MATRIX = auto()  # one of the last two axes is contiguous
    ROWS = auto()  # the last axis is contiguous
    DENSE = auto()  # row-major without gaps


def op_name(op: type) -> str:
    """Return the name by which users know an op: by default, its class's name in snake case."""
    return getattr(op, "public_name", "") or _snake_case(op.__name__)


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
@dataclass(frozen=True)
class Op:
    """A graph operation. Each subclass is a frozen dataclass, whose fields are its settings."""

    layout: ClassVar[Layout] = Layout.ROWS
    in_place: ClassVar[bool] = False  # its kernel overwrites the first input with the output
    is_recomputable: ClassVar[bool] = True  # if not, every checkpoint policy keeps its outputs

    def __init_subclass__(cls, eq: bool = True):
        dataclass(frozen=True, eq=eq)(cls)

    @property
    def kind(self) -> str:
        """The op's name, as user passes, checkpoint policies and `engine.explain` see it."""
        return op_name(type(self))

    @property
    def attributes(self) -> dict[str, Any]:
        """The op's settings by name, as user passes and `engine.explain` see them."""
        return {x.name: getattr(self, x.name) for x in fields(self) if x.repr}

    @property
    def overwrites(self) -> int:
        """The number of leading inputs that the kernel overwrites with the leading outputs."""
        return int(self.in_place)

    def infer(self, *inputs: Any, **_: Any) -> Sequence[Spec]:
        """Return the outputs' specs, by default that of the first input, or raise ShapeError."""
        return [inputs[0].spec]

    def gradient(self, node: Node, *grads: Any, **_: Any) -> Gradients:
        """Return the inputs' gradients, built from ops, given the outputs' (None if unused)."""
        raise NotImplementedError(f"{type(self).__name__} has no gradient")

    def expand(self, *inputs: Any, **_: Any) -> Sequence[Tensor]:
        """Decompose the op into simpler ones, for a back end without its kernel."""
        operands = ", ".join(str(x.spec) for x in inputs)
        raise NotImplementedError(f"this device has no kernel for {self.kind}({operands})")

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        return sum(math.prod(concrete(x.shape, sizes)) for x in outputs)

    def shortcut(self, node: Node) -> tuple[Op, tuple[Tensor, ...]] | None:
        """Return an op and inputs that recompute the first output from the other outputs."""
        return None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        trace = tape.trace.get()
        if trace and trace.assignments:
            inputs = tuple(map(trace.assignments.get, inputs, inputs))
        try:
            node = Node(self, inputs, self.infer(*inputs))
        except ShapeError as error:
            raise error.of(self.kind, (x.spec for x in inputs)) from None
        outputs = node.outputs
        if tape.grad_enabled.get() and any(needs_grad := [x._requires_grad for x in inputs]):
            node.needs_grad = needs_grad
            for output in outputs:
                output._requires_grad = output.dtype in dtypes.FLOATS
        if trace:
            trace.nodes.append(node)
        # Constants have no device, so they wait for the first op that joins them with data.
        elif not tape.lazy.get() and any(x.data is not None for x in inputs):
            tape.realize(outputs)
        return outputs
