"""A builder of one LLVM function, whose values have Python's operators.

Python runs while the function is built. So a loop over `range` is unrolled, and only one over
`Builder.range` is a loop of the machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from llvmlite import ir

from engine.graph import dtypes
from engine.graph.dtypes import DType

Type: TypeAlias = Any
Operand: TypeAlias = "Value | float"

BYTE, SHORT, INTEGER, WORD = map(ir.IntType, (8, 16, 32, 64))
HALF, FLOAT, POINTER = ir.HalfType(), ir.FloatType(), ir.PointerType()
CACHE_LINE = 64


def vector(element: Type, lanes: int) -> Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(integers: str, floats: str = "") -> Callable[[Value, Operand], Value]:
    def apply(left: Value, right: Operand) -> Value:
        emit = getattr(left.code.ir, floats if left.element == FLOAT else integers)
        return Value(left.code, emit(left.ir, left.code.value(right, left.type).ir))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def compare(left: Value, right: Operand) -> Value:
        emit = left.code.ir.fcmp_ordered if left.element == FLOAT else left.code.ir.icmp_signed
        return Value(left.code, emit(symbol, left.ir, left.code.value(right, left.type).ir))

    return compare


class Value:
    """A scalar or a vector. A right operand is broadcast, and a pointer is offset in bytes."""

    def __init__(self, code: Builder, value: Any):
        self.code, self.ir, self.type = code, value, value.type
        self.element, self.lanes = getattr(self.type, "element", self.type), 1
        if isinstance(self.type, ir.VectorType):
            self.lanes = self.type.count

    _add = _operator("add", "fadd")
    __sub__, __mul__ = _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _operator("", "fdiv"), _operator("udiv"), _operator("urem")
    __lshift__, __rshift__, __and__ = _operator("shl"), _operator("ashr"), _operator("and_")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __add__(self, other: Operand) -> Value:
        if not self.type.is_pointer:
            return self._add(other)
        offset = self.code.value(other).ir
        return Value(self.code, self.code.ir.gep(self.ir, [offset], source_etype=BYTE))

    def convert(self, instruction: str, element: Type) -> Value:
        """Apply one of LLVM's conversions, such as zext or sitofp, to each lane."""
        emit = getattr(self.code.ir, instruction)
        return Value(self.code, emit(self.ir, vector(element, self.lanes)))

    def view(self, kind: Type) -> Value:
        """Return the same bits as another type."""
        return Value(self.code, self.code.ir.bitcast(self.ir, kind))

    def shuffle(self, indices: Sequence[int], other: Value | None = None) -> Value:
        """Return these lanes. Those of `other` are numbered after this vector's own."""
        mask = ir.VectorType(INTEGER, len(indices))(list(indices))
        return Value(self.code, self.code.ir.shuffle_vector(self.ir, (other or self).ir, mask))

    def min(self, other: Operand) -> Value:
        return self.code.select(self < other, self, other)

    def max(self, other: Operand) -> Value:
        """Return the larger value, or this one if it is NaN."""
        return self.code.select(self < other, self.code.value(other, self.type), self)

    def load(self, element: Type, lanes: int = 1) -> Value:
        return Value(self.code, self.code.ir.load(self.ir, align=1, typ=vector(element, lanes)))

    def load_floats(self, dtype: DType, lanes: int = 1) -> Value:
        """Load floats that are stored as `dtype`, and upcast them to float32."""
        if dtype == dtypes.float32:
            return self.load(FLOAT, lanes)
        return self.load(SHORT, lanes).upcast(dtype)

    def upcast(self, dtype: DType) -> Value:
        """Return the float32 values of 16-bit integers that hold floats of this dtype."""
        if dtype == dtypes.float16:
            return self.convert("bitcast", HALF).convert("fpext", FLOAT)
        return (self.convert("zext", INTEGER) << 16).convert("bitcast", FLOAT)

    def store(self, value: Value) -> None:
        self.code.ir.store(value.ir, self.ir, align=1)

    def prefetch(self, level: int = 1) -> None:
        """Start to fetch the cache line at this address, valid or not, into that level of cache."""
        hints = (self.code.value(x, INTEGER) for x in (0, 4 - level, 1))
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self, *hints)


class Variable:
    """A local variable, which LLVM keeps in a register."""

    def __init__(self, initial: Value):
        self._type, self._slot = initial.type, initial.code.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


class Matrix(NamedTuple):
    """A matrix argument, as in `native.Matrix`. Its stride is in elements."""

    address: Value
    stride: Value
    rows: Value
    columns: Value

    @staticmethod
    def taken_from(words: Iterator[Value]) -> Matrix:
        return Matrix(next(words).convert("inttoptr", POINTER), *(next(words) for _ in range(3)))


class Builder:
    """A builder of a module with one function, which takes 64-bit words and returns nothing."""

    def __init__(self, name: str, parameters: int):
        self.module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [WORD] * parameters)
        function = ir.Function(self.module, signature, name)
        self._entry, self._body = function.append_basic_block(), function.append_basic_block()
        self.ir = ir.IRBuilder(self._body)
        self.arguments = [Value(self, x) for x in function.args]

    def finish(self) -> str:
        self.ir.ret_void()
        ir.IRBuilder(self._entry).branch(self._body)
        return str(self.module)

    def words_at(self, address: Value) -> Iterator[Value]:
        pointer = address.convert("inttoptr", POINTER)
        while True:
            yield pointer.load(WORD)
            pointer += 8

    def value(self, x: Operand | Sequence[float], kind: Type = WORD) -> Value:
        """Return a constant of this type, or a value that is broadcast to its lanes."""
        if not isinstance(x, Value):
            return Value(self, kind(x))
        if x.lanes > 1 or not isinstance(kind, ir.VectorType):
            return x
        first = self.ir.insert_element(kind(ir.Undefined), x.ir, INTEGER(0))
        return Value(self, first).shuffle([0] * kind.count)

    def allocate(self, kind: Type, count: int = 1) -> Value:
        """Return the address of uninitialized memory on the stack."""
        slot = ir.IRBuilder(self._entry).alloca(ir.ArrayType(kind, count) if count > 1 else kind)
        slot.type, slot.align = POINTER, CACHE_LINE
        return Value(self, slot)

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        """Call one of LLVM's intrinsics."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [x.type for x in arguments]), name)
        return Value(self, self.ir.call(self.module.globals[name], [x.ir for x in arguments]))

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{total.lanes}f32", total.type, a, b, total)

    def select(self, condition: Value, a: Value, b: Operand) -> Value:
        return Value(self, self.ir.select(condition.ir, a.ir, self.value(b, a.type).ir))

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Yield a loop's index once, for the caller to build the loop's body."""
        index = Variable(self.value(start))
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch((index.value < stop).ir, body, after)
        self.ir.position_at_end(body)
        yield index.value
        index.value += step
        self.ir.branch(test)
        self.ir.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.ir.if_then(condition.ir):
            yield

    def branches(self, condition: Value) -> Iterator[bool]:
        """Yield True and then False, for the caller to build what runs in each case."""
        with self.ir.if_else(condition.ir) as cases:
            for holds, case in zip((True, False), cases, strict=True):
                with case:
                    yield holds
