"""The machine operations that Numba lacks: pointers, 16-bit floats, atomics and calls by address.

Kernels use pointers rather than arrays because such loops vectorize whatever the row stride,
and compile several times faster.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model

from engine.backends.cpu.instruction_sets import IS_X86
from engine.backends.cpu.native import Bfloat16Matrix, Float16Matrix

Pointer: TypeAlias = Any

SHORT, INTEGER, WORD = ir.IntType(16), ir.IntType(32), ir.IntType(64)
HALF, FLOAT = ir.HalfType(), ir.FloatType()
STACK_VALUES = 256


class HalfPointer(types.CPointer):  # type: ignore[misc]
    """The Numba type of a pointer to 16-bit floats. Loads upcast to float32, and stores round."""

    def __init__(self, format: str):
        self.format = format
        super().__init__(types.float32)
        self.name = f"{format}*"

    @property
    def key(self) -> str:
        return self.format


BFLOAT16, FLOAT16 = HalfPointer("bfloat16"), HalfPointer("float16")
HALF_POINTERS = {Bfloat16Matrix: BFLOAT16, Float16Matrix: FLOAT16}


def upcast(builder: Any, format: HalfPointer, bits: Any) -> Any:
    if format == FLOAT16:
        return builder.fpext(builder.bitcast(bits, HALF), FLOAT)
    return builder.bitcast(builder.shl(builder.zext(bits, INTEGER), INTEGER(16)), FLOAT)


def downcast(builder: Any, format: HalfPointer, value: Any) -> Any:
    if format == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, HALF), SHORT)
    wide = builder.bitcast(value, INTEGER)
    odd = builder.and_(builder.lshr(wide, INTEGER(16)), INTEGER(1))  # so that ties go to even
    rounded = builder.lshr(builder.add(builder.add(wide, INTEGER(0x7FFF)), odd), INTEGER(16))
    is_nan = builder.fcmp_unordered("uno", value, value)  # rounding could carry it to infinity
    return builder.trunc(builder.select(is_nan, INTEGER(0x7FC0), rounded), SHORT)


def _model(manager: Any, pointer: HalfPointer) -> Any:
    return models.PrimitiveModel(manager, pointer, SHORT.as_pointer())


def _read(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer, index = arguments
    return upcast(builder, signature.args[0], builder.load(builder.gep(pointer, [index])))


def _write(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    pointer, index, value = arguments
    value = context.cast(builder, value, signature.args[2], types.float32)
    builder.store(downcast(builder, signature.args[0], value), builder.gep(pointer, [index]))


register_model(HalfPointer)(_model)
lower_builtin(operator.getitem, HalfPointer, types.Integer)(_read)
lower_builtin(operator.setitem, HalfPointer, types.Integer, types.Any)(_write)


def _primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that emits LLVM IR, given a builder and values, callable in kernels.

    Arguments are converted to the types in `parameters`; None leaves one unconverted.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            bundle = [builder.extract_value(arguments[0], i) for i in range(len(parameters))]
            values = [
                value if to is None else context.cast(builder, value, given, to)
                for value, given, to in zip(bundle, signature.args[0], parameters, strict=True)
            ]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        def declare(typing_context: Any, *arguments: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        declare.__name__ = emit.__name__
        return intrinsic(declare)

    return define


def _pointer_to(kind: Any, stored: Any) -> Any:
    @_primitive(kind, types.int64, types.int64)
    def pointer(builder: Any, address: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index])

    return pointer


# Each takes an address and an index, and points at that element.
float32_at = _pointer_to(types.CPointer(types.float32), FLOAT)
bfloat16_at, float16_at = _pointer_to(BFLOAT16, SHORT), _pointer_to(FLOAT16, SHORT)
int32_at = _pointer_to(types.CPointer(types.int32), INTEGER)
int64_at = _pointer_to(types.CPointer(types.int64), WORD)
uint16_at = _pointer_to(types.CPointer(types.uint16), SHORT)
uint8_at = bool_at = _pointer_to(types.CPointer(types.uint8), ir.IntType(8))


@_primitive(types.CPointer(types.float64))
def float64_on_stack(builder: Any) -> Any:
    """Return room for STACK_VALUES values, which is the same each time that this line runs."""
    return cgutils.alloca_once(builder, ir.DoubleType(), STACK_VALUES)


@intrinsic  # type: ignore[untyped-decorator]
def row(typing_context: Any, matrix: Any, index: Any) -> Any:
    """Return a pointer to a row of a matrix of floats, whose class gives the stored dtype."""
    pointer = HALF_POINTERS.get(matrix.instance_class, types.CPointer(types.float32))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, stride = (builder.extract_value(arguments[0], field) for field in (0, 1))
        first = builder.inttoptr(address, context.get_value_type(pointer))
        return builder.gep(first, [builder.mul(arguments[1], stride)])

    return pointer(matrix, types.int64), generate


@_primitive(types.float32, types.float32)
def round_to_bfloat16(builder: Any, x: Any) -> Any:
    return upcast(builder, BFLOAT16, downcast(builder, BFLOAT16, x))


@_primitive(types.float32, types.float32)
def round_to_float16(builder: Any, x: Any) -> Any:
    return upcast(builder, FLOAT16, downcast(builder, FLOAT16, x))


@_primitive(types.float32, types.int32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, FLOAT)


@_primitive(types.int32, types.float32)
def bits_of_float(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, INTEGER)


def _llvm_binary(name: str) -> Any:
    @_primitive(types.float32, types.float32, types.float32)
    def apply(builder: Any, a: Any, b: Any) -> Any:
        signature = ir.FunctionType(FLOAT, [FLOAT] * 2)
        function = builder.module.declare_intrinsic(name, [FLOAT], signature)
        return builder.call(function, [a, b], fastmath=("nnan", "nsz"))

    return apply


# The maximum and the minimum, ignoring NaN, in the form that LLVM vectorizes as a reduction.
fmax, fmin = _llvm_binary("llvm.maxnum"), _llvm_binary("llvm.minnum")


@_primitive(types.int64, types.int64, types.int64)
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    pointer = builder.inttoptr(address, WORD.as_pointer())
    return builder.atomic_rmw("add", pointer, amount, "acq_rel")


@_primitive(types.int64, types.int64)
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, WORD.as_pointer()), "acquire", 8, typ=WORD)


@_primitive(types.boolean, types.int64, types.int64, types.int64)
def compare_exchange(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    pointer = builder.inttoptr(address, WORD.as_pointer())
    return builder.extract_value(builder.cmpxchg(pointer, expected, value, "acq_rel", "acquire"), 1)


@_primitive(types.void)
def pause(builder: Any) -> None:
    """Tell the CPU that this thread is spinning."""
    name, hints = ("llvm.x86.sse2.pause", []) if IS_X86 else ("llvm.aarch64.isb", [INTEGER(15)])
    signature = ir.FunctionType(ir.VoidType(), [hint.type for hint in hints])
    builder.call(builder.module.declare_intrinsic(name, (), signature), hints)


def _caller(*parameters: Any) -> Any:
    @_primitive(types.void, types.int64, *parameters)
    def call(builder: Any, address: Any, *arguments: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.inttoptr(address, function.as_pointer()), arguments)

    return call


# Each takes the address of a C function, then its arguments.
call_usleep = _caller(types.int32)
call_kernel = _caller(*[types.int64] * 4)
call_gemm = _caller(*[types.int64] * 14)
call_sgemm = _caller(
    *[types.int64] * 6, types.float32, *[types.int64] * 4, types.float32, *[types.int64] * 2
)
