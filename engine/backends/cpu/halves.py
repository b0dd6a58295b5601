"""Numba pointers to 16-bit floats. Kernels see float32: loads upcast and stores round."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model

SHORT, INTEGER, HALF, FLOAT = ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType()


class HalfPointer(types.CPointer):  # type: ignore[misc]
    """The Numba type of a pointer to bfloat16 or float16 values."""

    def __init__(self, format: str):
        self.format = format
        super().__init__(types.float32)
        self.name = f"{format}*"

    @property
    def key(self) -> str:
        return self.format


BFLOAT16, FLOAT16 = HalfPointer("bfloat16"), HalfPointer("float16")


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
