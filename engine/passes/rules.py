"""Rewrite rules: passes that look at one node at a time."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from engine.graph import tape
from engine.graph.graph import Graph, Rewriter
from engine.graph.shapes import ShapeError
from engine.graph.tensor import Node, Tensor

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
