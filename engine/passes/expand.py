"""Replace each op that the back end has no kernel for by its expansion."""

from collections.abc import Callable

from engine.graph.graph import Graph, Rewrite, history
from engine.graph.tensor import Node
from engine.ops.views import Concatenate, View
from engine.passes.fuse import FUSIBLE


def expand(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    new = Rewrite(graph)

    def visit(node: Node) -> None:
        if isinstance(node.op, (*FUSIBLE, View, Concatenate)) or has_kernel(node):
            new.keep(node)
            return
        outputs = node.op.expand(*node.inputs)
        boundary = set(node.inputs)
        for inner in history(outputs, lambda x: None if x in boundary else x.producer):
            visit(inner)
        new.replace(node.outputs, [new[output] for output in outputs])

    for node in graph.nodes:
        visit(node)
    return new.finish()
