"""The expression printer for fused elementwise ops, shared by Numba, CUDA and WGSL."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MappingProxyType

import numpy as np

from engine.graph.dtypes import FLOATS, HALVES, DType
from engine.ops.elementwise import FUNCTIONS, Step


@cache
def hoist_constants(steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], list[int]]:
    """Strip the constants' values from the steps, and return them as integers, floats as bits.

    They become kernel arguments, so that maps which differ only in a number share one kernel.
    """

    def word(step: Step) -> int:
        if step.dtype not in FLOATS:
            return int(step.literal)
        with np.errstate(over="ignore"):
            return int(np.float32(step.literal).view(np.int32))

    words = [word(step) for step in steps if step.function == "constant"]
    return tuple(step._replace(literal="") for step in steps), words


def print_steps(
    define: Callable[[str, DType, str], str],
    steps: Sequence[Step],
    inputs: int,
    index: str,
    overrides: Mapping[str, str] = MappingProxyType({}),
) -> list[str]:
    """Return statements that define v<n> for each step, from inputs v0, ... and constants c0, ...

    `define` makes a statement of a name, a dtype and an expression. `overrides` has templates for
    functions that the language writes differently; "float" is its conversion to float.
    """
    statements, constants = [], 0
    for number, step in enumerate(steps, start=inputs):
        if step.function == "constant":
            template = "float_from_bits(c{})" if step.dtype in FLOATS else "c{}"
            expression = template.format(constants)
            constants += 1
        elif step.function == "index":
            expression = index
        elif step.function == "cast" and step.dtype in HALVES:
            value = overrides.get("float", "{0}").format(f"v{step.operands[0]}")
            expression = f"round_to_{step.dtype.name}({value})"
        else:
            source = overrides.get(step.function, FUNCTIONS[step.function].source)
            expression = source.format(*(f"v{i}" for i in step.operands))
        statements.append(define(f"v{number}", step.dtype, expression))
    return statements
