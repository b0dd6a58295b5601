"""Prints the arithmetic of a fused map, for any language that has `exp`, `choose` and the like."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.graph.dtypes import DType
from engine.ops.elementwise import FUNCTIONS, Step


class Dialect(NamedTuple):
    define: Callable[[str, DType, str], str]  # (name, type, expression) to a statement
    literal: Callable[[str], str]  # from Python's spelling of a number, "inf" and "nan" included


def print_steps(dialect: Dialect, steps: Sequence[Step], inputs: int, index: str) -> list[str]:
    """Statements that define v<n> for each step, from the inputs v0, v1 and so on."""
    statements = []
    for number, step in enumerate(steps, start=inputs):
        if step.function == "constant":
            expression = dialect.literal(step.literal)
        elif step.function == "index":
            expression = index
        else:
            expression = FUNCTIONS[step.function].source.format(*(f"v{i}" for i in step.operands))
        statements.append(dialect.define(f"v{number}", step.dtype, expression))
    return statements
