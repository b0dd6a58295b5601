"""Code generation for fused elementwise ops on WebGPU."""

from functools import cache
from string import ascii_lowercase

from engine.backends.geometry import loop_nest
from engine.backends.printer import hoist_constants, print_steps
from engine.backends.protocol import Call
from engine.backends.webgpu.shaders import TYPES
from engine.backends.webgpu.work import Grid, Launch, Operand, Shader
from engine.graph import dtypes
from engine.graph.array import Array
from engine.graph.dtypes import DType
from engine.graph.shapes import Spec
from engine.ops.elementwise import Map, Step

THREADS = 256
# WGSL has no overloading, and promises too little of its own functions; see math.wgsl.
OVERRIDES = {
    "float": "f32({0})",
    "where": "select({2}, {1}, {0} != 0)",
    "noise": "noise(u32({0}), u32({1}), u32({2}))",
    # A driver would fold x - x and x / x, and so hide a NaN, if it saw that both are x.
    "subtract": "{0} - select({1}, {1} + {1}, never())",
    "divide": "{0} / select({1}, {1} + {1}, never())",
    "power": "power({0}, {1})",
    **{name: f"exact_{name}({{0}})" for name in ("exp", "log", "tanh", "sin", "cos")},
}


def _define(name: str, dtype: DType, expression: str) -> str:
    if dtype == dtypes.boolean:
        return f"let {name} = i32(bool({expression}));"
    return f"let {name} = {TYPES[dtype]}({expression}){' & 255' * (dtype == dtypes.uint8)};"


@cache
def _statements(steps: tuple[Step, ...], inputs: int, index: str) -> tuple[str, ...]:
    constants = [step.dtype for step in steps if step.function == "constant"]
    words = [
        f"let c{n} = "
        + (f"joined(u32(p.high{n}), u32(p.low{n}));" if dtype == dtypes.int64 else f"p.low{n};")
        for n, dtype in enumerate(constants)
    ]
    return (*words, *print_steps(_define, steps, inputs, index, OVERRIDES))


def bind_map(op: Map, call: Call) -> list[Launch]:
    arrays, inputs = [*call.inputs, *call.outputs], len(call.inputs)
    loops = loop_nest(arrays, call.outputs[0].shape)
    axes = ascii_lowercase.replace("p", "")[: len(loops.shape)]  # p is the parameters
    pairs = zip(arrays, loops.strides, strict=True)
    views = (x._replace(shape=tuple(loops.shape), strides=tuple(strides)) for x, strides in pairs)
    operands = {f"x{n}": Operand(x, axes, n >= inputs) for n, x in enumerate(views)}
    steps, constants = hoist_constants(op.steps)
    scalars: dict[str, int] = {}
    for n, word in enumerate(constants):
        scalars |= {f"low{n}": (word + 2**31) % 2**32 - 2**31, f"high{n}": word >> 32}
    statements = _statements(steps, inputs, f"p.first_{axes[-1]} + {axes[-1]}")
    values = {"axes": axes, "inputs": inputs, "statements": statements, "results": op.results}
    shader = Shader.of("map", THREADS, **values)
    return [Launch(shader, operands, Grid(axes), scalars)]


def copy_launches(source: Array, target: Array) -> list[Launch]:
    return bind_map(Map.copying(Spec(target.shape, target.dtype)), Call([source], [target], []))
