"""Code generation for fused elementwise ops on CUDA."""

import math
from collections.abc import Sequence
from functools import cache

from engine.backends.cuda.launches import C_TYPES, KernelLaunch, program, vector_width
from engine.backends.geometry import Access, loop_nest
from engine.backends.printer import hoist_constants, print_steps
from engine.backends.protocol import Call
from engine.graph.dtypes import DType, widened
from engine.ops.elementwise import Map, Step

THREADS = 256


def _define(name: str, dtype: DType, expression: str) -> str:
    return f"{C_TYPES[widened(dtype)]} {name} = {expression};"


def statements(steps: Sequence[Step], inputs: int) -> list[str]:
    return print_steps(_define, steps, inputs, index="first + e")


def bind_map(op: Map, call: Call) -> list[KernelLaunch]:
    arrays = [*call.inputs, *call.outputs]
    if unknown := op.types_used(x.dtype for x in call.inputs) - C_TYPES.keys():
        raise NotImplementedError(f"CUDA has no kernels for {unknown.pop()}")
    loops = loop_nest(arrays, call.outputs[0].shape)
    accesses, count = loops.accesses(), math.prod(loops.shape)
    layout, offsets = [count, *loops.shape], [loops.shape[-1]]
    for array, access, strides in zip(arrays, accesses, loops.strides, strict=True):
        layout += [array.address, *strides]
        if access == "contiguous":
            outer = (step for step, n in zip(strides[:-1], loops.shape, strict=False) if n > 1)
            offsets += [array.address // array.dtype.itemsize, *outer]
    width = vector_width(offsets)
    kinds = tuple(zip((x.dtype for x in arrays), accesses, strict=True))
    steps, constants = hoist_constants(op.steps)
    layout += constants
    source = program(_source(steps, len(constants), op.results, kinds, len(loops.shape)), width)
    return [KernelLaunch.of(source, "map", -(-count // (width * THREADS)), THREADS, layout)]


@cache
def _source(
    steps: tuple[Step, ...],
    constants: int,
    results: tuple[int, ...],
    arrays: tuple[tuple[DType, Access], ...],
    rank: int,
) -> str:
    """Generate a map kernel, N elements to a thread. `w` is the count, shape, arrays, constants."""
    inputs = len(arrays) - len(results)
    before = ["i64 first = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * N, i0 = first;"]
    before.append("if (first >= layout.w[0]) return;")
    for axis in range(rank - 1, 0, -1):
        before.append(f"i64 i{axis} = i0 % layout.w[{1 + axis}]; i0 /= layout.w[{1 + axis}];")
    elements, after = [], []
    for number, (dtype, access) in enumerate(arrays):
        base, c_type = (number + 1) * (rank + 1), C_TYPES[dtype]
        index = " + ".join(f"i{axis} * layout.w[{base + 1 + axis}]" for axis in range(rank))
        before.append(f"{c_type}* p{number} = ({c_type}*)layout.w[{base}] + {index};")
        if access != "contiguous":
            step = f"e * layout.w[{base + rank}]"
            elements.append(f"p{number}[{step}]" if access == "strided" else f"*p{number}")
            continue
        elements.append(f"x{number}[e]")
        initial = f" = load(p{number})" if number < inputs else ""
        before.append(f"Vec<{c_type}> x{number}{initial};")
        if number >= inputs:
            after.append(f"store(p{number}, x{number});")
    first = (len(arrays) + 1) * (rank + 1)
    before += [f"i64 c{i} = layout.w[{first + i}];" for i in range(constants)]
    each = [
        *(_define(f"v{i}", arrays[i][0], elements[i]) for i in range(inputs)),
        *statements(steps, inputs),
        *(f"{x} = v{value};" for x, value in zip(elements[inputs:], results, strict=True)),
    ]
    lines = [*before, "EACH {", *(f"  {x}" for x in each), "}", *after]
    body = "".join(f"  {line}\n" for line in lines)
    layout = f"struct Layout {{ i64 w[{first + constants}]; }};"
    return f'{layout}\n\nextern "C" __global__ void map(Layout layout) {{\n{body}}}\n'
