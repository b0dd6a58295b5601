"""Compute each distinct value once, and drop rearrangements that cancel."""

from collections.abc import Sequence

from engine.graph.graph import Graph, Rewrite
from engine.graph.tensor import Op, Tensor
from engine.ops.views import Permute, permute


def simplify(graph: Graph) -> Graph:
    new = Rewrite(graph)
    seen: dict[tuple[Op, tuple[Tensor, ...]], Sequence[Tensor]] = {}
    for node in graph.nodes:
        inputs = tuple(new.inputs(node))
        key = (node.op, inputs)
        if key not in seen:
            seen[key] = _shortcut(node.op, inputs) or new.keep(node)
        new.replace(node.outputs, seen[key])
    return new.finish()


def _shortcut(op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
    if isinstance(op, Permute) and (inner := inputs[0].producer) and isinstance(inner.op, Permute):
        return [permute(inner.inputs[0], *(inner.op.axes[axis] for axis in op.axes))]
    return None
