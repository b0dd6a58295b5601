"""Compute each distinct value once, and drop transposes that cancel or that a product absorbs."""

from collections.abc import Sequence
from dataclasses import replace

from engine.graph.graph import Graph, Rewrite
from engine.graph.tape import Phase, Scope
from engine.graph.tensor import Node, Op, Tensor
from engine.ops.matmul import Product
from engine.ops.views import Permute


def simplify(graph: Graph) -> Graph:
    new = Rewrite(graph)
    seen: dict[tuple[Op, tuple[Tensor, ...], Scope | None], Sequence[Tensor]] = {}
    for node in graph.nodes:
        op, inputs = _absorbing(node.op, new.inputs(node))
        # A recomputed value is a duplicate on purpose.
        key = (op, tuple(inputs), node.scope if node.scope.phase is Phase.RECOMPUTED else None)
        if isinstance(op, Permute) and list(op.axes) == sorted(op.axes):
            seen[key] = inputs
        elif key not in seen:
            seen[key] = Node(op, inputs, node.outputs, node.scope).outputs
        new.replace(node.outputs, seen[key])
    return new.finish()


def _absorbing(op: Op, inputs: list[Tensor]) -> tuple[Op, list[Tensor]]:
    if isinstance(op, Permute) and (inner := inputs[0].producer) and isinstance(inner.op, Permute):
        return Permute(tuple(inner.op.axes[axis] for axis in op.axes)), list(inner.inputs)
    if isinstance(op, Product):
        transposed = list(op.transposed)
        for factor in (-2, -1):
            if (inner := inputs[factor].producer) and _is_transpose(inner.op):
                inputs[factor], transposed[factor] = inner.inputs[0], not transposed[factor]
        return replace(op, transposed=(transposed[0], transposed[1])), inputs
    return op, inputs


def _is_transpose(op: Op) -> bool:
    if not isinstance(op, Permute):
        return False
    rank = len(op.axes)
    return op.axes == (*range(rank - 2), rank - 1, rank - 2)
