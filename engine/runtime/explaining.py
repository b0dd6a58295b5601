"""What the compiler makes of a function, without running it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine.graph.printing import as_text
from engine.passes import Pipeline, Stage
from engine.passes.policies import PolicySpec, parse_policy
from engine.passes.recompute import TradeOff
from engine.passes.rules import Rule
from engine.runtime.traced_call import TracedCall


class Explanation(NamedTuple):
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
    """What each pass does to `function(*args)` and its backward pass."""
    chosen = None if policy is None else parse_policy(policy)
    call = TracedCall(function, (args, {}), chosen, passes)
    pipeline = Pipeline(call.traced, reporting=True).optimise(passes)
    pipeline.run("recompute", lambda graph: call.graph)
    pipeline.lower(call.backend)
    return Explanation(pipeline.stages, as_text(call.traced), as_text(pipeline.graph))


def trade_off(function: Callable[..., Any], *args: Any, policy: PolicySpec) -> TradeOff:
    """What `policy` keeps, drops and recomputes for `function(*args)`."""
    return TradeOff.of(TracedCall(function, (args, {}), parse_policy(policy)).graph, {})
