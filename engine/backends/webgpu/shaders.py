"""Generation of a launch's WGSL source, and of the bytes of its uniform parameters."""

import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from engine.backends.webgpu.work import WORD, Binding, Launch, Shader
from engine.graph import dtypes
from engine.graph.dtypes import DType

# The WGSL type in which each dtype is computed. A boolean is 0 or 1.
TYPES = {
    **dict.fromkeys((dtypes.boolean, dtypes.uint8, dtypes.int32), "i32"),
    **dict.fromkeys((*dtypes.HALVES, dtypes.float32), "f32"),
    dtypes.int64: "i64",
}


class Access(NamedTuple):
    """The part of an operand's description that is compiled into a shader."""

    name: str
    dtype: DType
    rank: int
    binding: int | None  # None if the operand is empty
    is_written: bool


class Signature(NamedTuple):
    """The cache key of a compute pipeline. Sizes, strides and offsets are not part of it."""

    shader: Shader
    operands: tuple[Access, ...]
    parameters: tuple[tuple[str, bool], ...]  # each with whether it is a float

    @property
    def bindings(self) -> int:
        return len({x.binding for x in self.operands} - {None})


def describe(launch: Launch, bindings: Sequence[Binding]) -> tuple[Signature, bytes]:
    indices = {name: number for number, binding in enumerate(bindings) for name in binding.names}
    lengths, accesses = launch.lengths, []
    values = {"groups": launch.groups, **lengths, **launch.scalars}
    values |= {f"first_{axis}": launch.starts.get(axis, 0) for axis in lengths}
    for name, (array, _, is_written) in launch.operands.items():
        index = indices.get(name)
        accesses.append(Access(name, array.dtype, len(array.shape), index, is_written))
        start = array.offset if index is None else bindings[index].start
        values[f"{name}_start"] = (array.offset - start) // array.dtype.itemsize
        for axis, (length, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
            values[f"{name}_stride{axis}"] = stride if length > 1 and array.size else 0
    parameters = tuple((name, isinstance(x, float)) for name, x in values.items())
    layout = "".join("f" if is_float else "i" for _, is_float in parameters)
    packed = struct.pack(layout, *values.values())
    return Signature(launch.shader, tuple(accesses), parameters), packed


def source(signature: Signature, has_int64: bool) -> str:
    shader, operands, parameters = signature
    # Neighbours in a word are written by different threads, so that has to be atomic.
    atomic = {x.binding for x in operands if x.is_written and x.dtype.itemsize < WORD}
    values = dict(shader.values)
    atomic |= {x.binding for x in operands if x.name == values.get("summed")}
    template = _templates().get_template("main.wgsl")
    return template.render(
        values,
        kernel=f"{shader.name}.wgsl",
        threads=shader.threads,
        operands=operands,
        parameters=parameters,
        bindings=signature.bindings,
        atomic=atomic,
        has_int64=has_int64,
        types=TYPES,
        type_of={x.name: TYPES[x.dtype] for x in operands},
    )


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("kernels")),
        line_statement_prefix="#",
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        auto_reload=False,
    )
