"""Rewrite rules, which look at one node at a time, and elimination of dead and duplicate code.

No rule may hide a NaN or an infinity, so x * 0, x - x and x / x stay.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from engine.graph import dtypes, tape
from engine.graph.graph import Graph, Rewriter
from engine.graph.shapes import ShapeError
from engine.graph.tape import Phase, Scope
from engine.graph.tensor import Node, Op, Tensor
from engine.ops.constants import Constant, constant
from engine.ops.custom import CustomGradient
from engine.ops.elementwise import Elementwise, exactly
from engine.ops.matmul import MatmulOp
from engine.ops.views import Broadcast, Permute, Reshape, View, broadcast, permute

# The operand that changes nothing, and the sides on which it may stand.
NEUTRAL = {"add": (0, (0, 1)), "multiply": (1, (0, 1)), "subtract": (0, (1,)), "divide": (1, (1,))}

# Returns the replacements of the node's outputs, written in ops, or None to keep them.
Rule: TypeAlias = Callable[[Node], Tensor | Sequence[Tensor] | Literal[False] | None]


def apply_rule(rule: Rule, graph: Graph) -> Graph:
    """Apply a rule to every node. If any changes, return a new graph and invalidate the old."""
    new = Rewriter(graph)
    for node in graph.nodes:
        if new.replaced:
            node.inputs, node.order = tuple(new.inputs(node)), next(Node.clock)
        tape.scope.set(node.scope)
        if (result := rule(node)) is None or result is False:
            continue
        outputs = [result] if isinstance(result, Tensor) else result
        for old, replacement in zip(node.outputs, outputs, strict=True):
            if replacement.spec != old.spec:
                error = ShapeError(f"a pass must keep the shape and type of a {node.kind}")
                raise error.of(rule_name(rule), [old.spec, replacement.spec])
            if replacement is not old:
                new.replaced[old] = replacement
    return new.finish() if new.replaced else graph


def rule_name(rule: Rule) -> str:
    return str(getattr(rule, "__name__", rule))


def eliminate_dead_code(graph: Graph) -> Graph:
    """Return a copy of the graph with only the nodes that its results need."""
    new = Rewriter(graph)
    for node in Graph(graph.inputs, graph.outputs, graph.updates).nodes:
        new.keep(node)
    return new.finish()


def uniform_value(x: Tensor) -> float | None:
    """Return the value of all elements of `x` if it is a constant, and otherwise None."""
    node = x.producer
    if node and isinstance(node.op, Broadcast):
        node = node.inputs[0].producer
    return node.op.value if node and isinstance(node.op, Constant) else None


def fold_constants(node: Node) -> Tensor | Sequence[Tensor] | None:
    op = node.op
    if isinstance(op, View) and (number := uniform_value(node.inputs[0])) is not None:
        is_folded = isinstance(op, Broadcast) and isinstance(_producer_op(node.inputs[0]), Constant)
        return None if is_folded else [_filled(number, x) for x in node.outputs]
    if not isinstance(op, Elementwise):
        return None
    (output,), numbers = node.outputs, [uniform_value(x) for x in node.inputs]
    if None not in numbers:
        pairs = zip(numbers, node.inputs, strict=True)
        operands = [np.array(number, dtypes.exact(x.dtype)) for number, x in pairs]
        with np.errstate(all="ignore"):
            value = exactly(op.function, operands, op.dtype).astype(op.dtype)
        return _filled(value.item(), output)
    if op.function == "where" and numbers[0] is not None:
        return broadcast(node.inputs[1 if numbers[0] else 2], output.shape)
    neutral, sides = NEUTRAL.get(op.function, (0, ()))
    for side in sides:
        if numbers[side] == neutral:
            return broadcast(node.inputs[1 - side], output.shape)
    return None


def _filled(number: float, like: Tensor) -> Tensor:
    return broadcast(constant(number, like.dtype), like.shape)


def _producer_op(x: Tensor) -> Op | None:
    return x.producer.op if x.producer else None


def simplify(node: Node) -> Tensor | None:
    """Drop an op that changes nothing, or merge two views or two negations in a row."""
    op = node.op
    if not isinstance(op, CustomGradient | Permute | Reshape | Elementwise):
        return None
    x = node.inputs[0]
    is_noop_cast = op.kind == "cast" and x.dtype == node.outputs[0].dtype not in dtypes.HALVES
    if isinstance(op, CustomGradient) or is_noop_cast:
        return x
    if (inner := x.producer) is None or inner.kind != op.kind:
        return None
    if isinstance(op, Permute) and isinstance(inner.op, Permute):
        return permute(inner.inputs[0], *(inner.op.axes[axis] for axis in op.axes))
    if isinstance(op, Reshape):
        return inner.inputs[0].reshape(op.shape)
    return inner.inputs[0] if op.kind == "negate" else None


def share_subexpressions(graph: Graph) -> Graph:
    seen: dict[tuple[Op, tuple[Tensor, ...], Scope | None], Node] = {}

    def earlier(node: Node) -> Sequence[Tensor] | None:
        # A recomputed value is a duplicate on purpose.
        scope = node.scope if node.scope.phase is Phase.RECOMPUTED else None
        first = seen.setdefault((node.op, node.inputs, scope), node)
        return None if first is node else first.outputs

    return apply_rule(earlier, graph)


def absorb_transposes(node: Node) -> Sequence[Tensor] | None:
    """Fold a matmul's transposed operands into its `transposed` flags."""
    if not isinstance(node.op, MatmulOp):
        return None
    inputs, transposed = list(node.inputs), list(node.op.transposed)
    for side in (-2, -1):
        if (inner := inputs[side].producer) and _is_transpose(inner.op):
            inputs[side], transposed[side] = inner.inputs[0], not transposed[side]
    if tuple(transposed) == node.op.transposed:
        return None
    op = replace(node.op, transposed=(transposed[0], transposed[1]))
    return Node(op, inputs, node.outputs).outputs


def _is_transpose(op: Op) -> bool:
    if not isinstance(op, Permute):
        return False
    rank = len(op.axes)
    return op.axes == (*range(rank - 2), rank - 1, rank - 2)
