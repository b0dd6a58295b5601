"""Passes that look at one node at a time."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from engine.graph import tape
from engine.graph.graph import Graph, Rewrite
from engine.graph.shapes import ShapeError
from engine.graph.tensor import Node, Tensor

# Gives what is to stand for the node's outputs, written in ops, or None to keep them.
Rule: TypeAlias = Callable[[Node], Tensor | Sequence[Tensor] | Literal[False] | None]


def applying(rule: Rule, graph: Graph) -> Graph:
    """The graph itself if the rule changes nothing, and otherwise a new one, which ruins it."""
    new = Rewrite(graph)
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
                raise error.of(name_of(rule), [old.spec, replacement.spec])
            if replacement is not old:
                new.replaced[old] = replacement
    return new.finish() if new.replaced else graph


def name_of(rule: Rule) -> str:
    return str(getattr(rule, "__name__", rule))
