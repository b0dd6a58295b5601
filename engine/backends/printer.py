"""Prints the arithmetic of a fused map, for any language that has `exp`, `choose` and the like."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MappingProxyType

import numpy as np

from engine.graph.dtypes import FLOATS, HALVES, DType
from engine.ops.elementwise import FUNCTIONS, Step


@cache
def hoist_constants(steps: tuple[Step, ...]) -> tuple[tuple[Step, ...], list[int]]:
    """The steps without their constants' values, and those as words, floats by their 32 bits.

    They become arguments, so that maps which differ only in a number share one kernel.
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
    spellings: Mapping[str, str] = MappingProxyType({}),
) -> list[str]:
    """Statements that define v<n> for each step, from the inputs v0, v1, ... and words c0, c1, ...

    `define` makes a statement of a name, a type and an expression. `spellings` are for the
    functions that the language writes otherwise, and under "float" for a conversion that it needs.
    """
    statements, constants = [], 0
    for number, step in enumerate(steps, start=inputs):
        if step.function == "constant":
            expression = (
                f"float_from_bits(c{constants})" if step.dtype in FLOATS else f"c{constants}"
            )
            constants += 1
        elif step.function == "index":
            expression = index
        elif step.function == "cast" and step.dtype in HALVES:
            value = spellings.get("float", "{0}").format(f"v{step.operands[0]}")
            expression = f"round_to_{step.dtype.name}({value})"
        else:
            source = spellings.get(step.function, FUNCTIONS[step.function].source)
            expression = source.format(*(f"v{i}" for i in step.operands))
        statements.append(define(f"v{number}", step.dtype, expression))
    return statements
