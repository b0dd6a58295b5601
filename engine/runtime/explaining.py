"""`engine.explain` and `engine.trade_off`, which compile a function without running it."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from engine.graph.graph import Graph
from engine.graph.tape import Phase, Scope
from engine.graph.tensor import Tensor
from engine.passes import Pipeline, Stage
from engine.passes.policies import PolicySpec, parse_policy
from engine.passes.recompute import TradeOff
from engine.passes.simplify import Rule
from engine.runtime.traced_call import TracedCall


class Explanation(NamedTuple):
    """The report of `explain`: each pass's effect, and the graph before and after them all."""

    passes: list[Stage]
    traced: str  # the graph as it was recorded
    graph: str  # as it runs

    def __str__(self) -> str:
        return "\n".join([*map(str, self.passes), "", self.graph])


def explain(
    function: Callable[..., Any],
    *args: Any,
    policy: PolicySpec | None = None,
    passes: Sequence[Rule] = (),
) -> Explanation:
    """Report what each pass does to `function(*args)` and its backward pass."""
    parsed = None if policy is None else parse_policy(policy)
    call = TracedCall(function, (args, {}), parsed, passes)
    pipeline = Pipeline(call.traced, reporting=True).optimize(passes)
    pipeline.run("recompute", lambda graph: call.graph)
    pipeline.lower(call.backend)
    return Explanation(pipeline.stages, _as_text(call.traced), _as_text(pipeline.graph))


def trade_off(function: Callable[..., Any], *args: Any, policy: PolicySpec) -> TradeOff:
    """Report what `policy` keeps, drops and recomputes for `function(*args)`."""
    return TradeOff.of(TracedCall(function, (args, {}), parse_policy(policy)).graph, {})


def _as_text(graph: Graph) -> str:
    """Format a graph as text, with a line for each node."""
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
