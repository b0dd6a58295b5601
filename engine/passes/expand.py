"""The pass that decomposes each op for which the back end has no kernel."""

from collections.abc import Callable

from engine.graph import tape
from engine.graph.graph import Graph, InPlaceRewriter, ancestors
from engine.graph.tensor import Node
from engine.ops.constants import Literal
from engine.ops.elementwise import Elementwise, rounded
from engine.ops.views import Concatenate, View
from engine.passes.fuse import FUSIBLE


def expand(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    new = InPlaceRewriter(graph)

    def visit(node: Node) -> None:
        if isinstance(node.op, (*FUSIBLE, View, Concatenate, Literal)) or has_kernel(node):
            new.keep(node)
            return
        outputs = node.op.expand(*node.inputs)
        boundary = set(node.inputs)
        for inner in ancestors(outputs, lambda x: None if x in boundary else x.producer):
            visit(inner)
        new.replace(node.outputs, [new[output] for output in outputs])

    for node in graph.nodes:
        tape.scope.set(node.scope)
        visit(node)
        # Otherwise a forward value would depend on what it is fused with, and so on the policy.
        if node.scope is not tape.BACKWARD:
            for x in node.outputs:
                if (last := new[x].producer) and isinstance(last.op, Elementwise):
                    new.replace([x], [new[x] if last.op.function == "cast" else rounded(new[x])])
    return new.finish()
