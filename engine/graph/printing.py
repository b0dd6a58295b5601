"""A graph as text, a line for each node."""

from collections.abc import Iterable
from itertools import groupby

from engine.graph.graph import Graph
from engine.graph.tape import Phase, Scope
from engine.graph.tensor import Tensor


def as_text(graph: Graph) -> str:
    state = graph.state()
    values = [x for node in graph.nodes for x in node.outputs]
    groups = {"input": graph.inputs, "state": state, "v": values}
    names = {x: f"{prefix}{n}" for prefix, group in groups.items() for n, x in enumerate(group)}

    def listed(tensors: Iterable[Tensor]) -> list[str]:
        return [names[x] for x in tensors]

    def declared(tensors: Iterable[Tensor]) -> str:
        return ", ".join(f"{names[x]}: {x.spec}" for x in tensors)

    lines = [declared([x]) for x in (*graph.inputs, *state)]
    blocks: dict[Scope, int] = {}
    for scope, nodes in groupby(graph.nodes, lambda node: node.scope):
        if scope.phase is Phase.BLOCK:
            lines.append(f"block {blocks.setdefault(scope, len(blocks))}:")
        elif scope.phase is not Phase.OUTSIDE:
            lines.append(f"{scope.phase.name.lower()}:")
        indent = "" if scope.phase is Phase.OUTSIDE else "  "
        for node in nodes:
            settings = [f"{name}={value}" for name, value in node.attributes.items()]
            arguments = ", ".join(listed(node.inputs) + settings)
            lines.append(f"{indent}{declared(node.outputs)} = {node.kind}({arguments})")
    lines += [f"{names[x]} <- {names[value]}" for x, value in graph.updates.items()]
    return "\n".join([*lines, f"return {', '.join(listed(graph.outputs))}".rstrip()])
