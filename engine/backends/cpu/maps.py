"""Code generation for fused elementwise ops on the CPU."""

import math
from collections.abc import Sequence
from functools import cache

from engine.backends.cpu.machine_code import entry_address
from engine.backends.cpu.native import TASK_ELEMENTS, Launch, as_words
from engine.backends.geometry import Access, loop_nest
from engine.backends.printer import hoist_constants, print_steps
from engine.backends.protocol import Call
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.ops.elementwise import Map, Step

IMPORTS = (
    "import numpy as np\n"
    "from math import cos, expm1, log, log1p, pow, sin, sqrt, tanh\n"
    "from engine.backends.cpu.kernels.scalar import choose, erfc, exp, noise"
)


def bind_map(op: Map, call: Call) -> list[Launch]:
    # An output that is also an input must use the same pointer, or its loop is not vectorized.
    operands = [*call.inputs, *call.outputs]
    keys = [(x.address, x.shape, x.strides, x.dtype) for x in operands]
    distinct = list(dict.fromkeys(keys))
    arrays = [operands[keys.index(key)] for key in distinct]
    loops = loop_nest(arrays, call.outputs[0].shape)
    steps, constants = hoist_constants(op.steps)
    array_of = tuple(distinct.index(key) for key in keys)
    kinds = tuple(zip((x.dtype for x in arrays), loops.accesses(), strict=True))
    entry = _compile(steps, len(constants), op.results, array_of, kinds, len(loops.shape))
    words = list(loops.shape)
    for array, strides in zip(arrays, loops.strides, strict=True):
        words += [array.address, *strides]
    return [Launch(entry, as_words(*words, *constants), math.prod(loops.shape), TASK_ELEMENTS)]


@cache
def _compile(
    steps: tuple[Step, ...],
    constants: int,
    results: tuple[int, ...],
    array_of: tuple[int, ...],
    arrays: tuple[tuple[DType, Access], ...],
    rank: int,
) -> int:
    """Compile a map's kernel, which walks a task's elements one innermost row at a time."""
    run = ["rest = start"]
    for axis in reversed(range(rank)):
        run += [f"i{axis} = rest % words[{axis}]", f"rest //= words[{axis}]"]
    run.append(f"count = min(words[{rank - 1}] - i{rank - 1}, stop - start)")
    elements = []
    for number, (dtype, access) in enumerate(arrays):
        base = rank + number * (rank + 1)
        index = " + ".join(f"i{axis} * words[{base + 1 + axis}]" for axis in range(rank))
        run.append(f"p{number} = {dtype.name}_at(words[{base}], {index})")
        if access == "broadcast":
            run.append(f"x{number} = p{number}[0]")
            elements.append(f"x{number}")
        elif access == "strided":
            run.append(f"step{number} = words[{base + rank}]")
            elements.append(f"p{number}[i * step{number}]")
        else:
            elements.append(f"p{number}[i]")
    inputs, outputs = array_of[: -len(results)], array_of[-len(results) :]
    element = [
        *(_define(f"v{i}", arrays[array][0], elements[array]) for i, array in enumerate(inputs)),
        *print_steps(_define, steps, len(inputs), index="start + i"),
        *(f"{elements[array]} = v{value}" for array, value in zip(outputs, results, strict=True)),
    ]
    run += ["for i in range(count):", *_indent(element), "start += count"]
    first = rank + len(arrays) * (rank + 1)
    hoisted = [f"c{i} = words[{first + i}]" for i in range(constants)]
    body = (*hoisted, "while start < stop:", *_indent(run))
    return entry_address(IMPORTS, body, ordered_sums=True)


def _define(name: str, dtype: DType, expression: str) -> str:
    return f"{name} = np.{dtypes.widened(dtype).name}({expression})"


def _indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
