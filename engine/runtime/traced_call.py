"""A call of a user's function, traced together with its backward pass."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from engine.graph import tape
from engine.graph.autodiff import backprop
from engine.graph.graph import Graph
from engine.graph.tape import Phase
from engine.graph.tensor import Tensor
from engine.ops.assigning import undo_unless
from engine.passes import Pipeline
from engine.passes.budget import least_recomputation
from engine.passes.policies import NAMED_POLICIES, Budget, Policy, save_all
from engine.passes.recompute import Activations, Choice, kept_values, recompute
from engine.passes.simplify import Rule
from engine.runtime.eager import device_of
from engine.runtime.program import CompiledGraph
from engine.runtime.pytree import tree_replace, tree_tensors

Arguments = tuple[Sequence[Any], dict[str, Any]]


class Backward(NamedTuple):
    """A call's graph with its backward pass, from `seeds` to the gradients of `leaves`."""

    graph: Graph
    seeds: dict[Tensor, Tensor]  # each result's gradient
    leaves: list[Tensor]


class TracedCall:
    """The graph of one call of a user's function, with its side effects and checkpoint policy.

    The inputs of `graph` are the tensor arguments, each `.grad` that is read, and the host scalars.
    Its outputs are the callbacks' scalars, the results, and each `.grad` that is set. If the
    function leaves `backward()` to its caller, `graph` goes on with the backward pass.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        policy: Policy | Budget | None,
        rules: Sequence[Rule] = (),
    ):
        given, self.rules = tree_tensors(arguments), rules
        self.placeholders = [Tensor(*x.spec, requires_grad=x.requires_grad) for x in given]
        for placeholder, x in zip(self.placeholders, given, strict=True):
            placeholder.grad = None if x.grad is None else Tensor(*x.spec)
        self.forward = self._trace(function, tree_replace(arguments, self.placeholders))
        self.state = self.forward.state()
        self.backend = device_of([*given, *self.state])
        before = self.trace.old_requires_grad
        self._required = {x: before.get(x, x.requires_grad) for x in self.state}
        self.new_requires_grad = {x: x.requires_grad for x in before}
        self.differentiable = [x for x in self.results if x.requires_grad]
        self.backward: Backward | None = None
        if self.differentiable and not any(x.scope is tape.BACKWARD for x in self.forward.nodes):
            self.traced, seeds, leaves = self._with_backward(self.differentiable)
            self.graph = self._apply_policy(policy, self.traced)
            self.backward = Backward(self.graph, seeds, leaves)
        else:
            self.traced, self.graph = self.forward, self._apply_policy(policy, self.forward)

    def _trace(self, function: Callable[..., Any], arguments: Arguments) -> Graph:
        with tape.tracing() as trace:
            returned = function(*arguments[0], **arguments[1])
            latest = (trace.assignments.get(x, x) for x in tree_tensors(returned))
            self.trace, self.returned = trace, tree_replace(returned, latest)
            self._keep_lasting_effects()
            if trace.checks and trace.assignments:
                undo_unless(reduce(and_, trace.checks), trace, {})
        self.results = tree_tensors(self.returned)
        inputs = tree_tensors([self.placeholders, trace.grads_read, list(trace.host_inputs)])
        grads = [x for x in trace.grads_set.values() if x is not None]
        outputs = [*(x for x, _ in trace.callbacks), *self.results, *grads]
        return Graph(inputs, outputs, trace.assignments, trace.nodes)

    def _keep_lasting_effects(self) -> None:
        """Drop the side effects on the function's intermediate tensors, which end with it."""
        trace, assigned = self.trace, self.trace.assignments
        if assigned.keys() & set(self.placeholders):
            raise ValueError("assign() works on a tensor that is closed over, not on an argument")
        if trace.created & {*assigned, *trace.grads_set}:
            raise ValueError("make a tensor that changes or has a gradient outside of the function")
        changed = {x: grad for x, grad in trace.grads_read.items() if grad in assigned}
        lasting = {x for x in (*assigned, *trace.grads_set, *changed) if x.data}
        lasting.update(self.placeholders)
        trace.grads_set = {
            x: None if grad is None else assigned.get(grad, grad)
            for x, grad in (changed | trace.grads_set).items()
            if x in lasting
        }
        trace.assignments = {x: value for x, value in assigned.items() if x in lasting}

    def is_valid(self, arguments: Sequence[Tensor]) -> bool:
        """Return whether tracing the function on these arguments would give the same graph now."""
        actual = dict(zip(self.placeholders, arguments, strict=True))
        grads_read = self.trace.grads_read.items()
        return (
            all(getter() == value for getter, value in self.trace.guards)
            and all(x.requires_grad == required for x, required in self._required.items())
            and all((actual.get(x, x).grad is None) == (grad is None) for x, grad in grads_read)
        )

    def backward_for(self, results: Sequence[Tensor]) -> Backward:
        """Build the backward pass for only some results, recomputing all that it needs."""
        graph, seeds, leaves = self._with_backward(results)
        return Backward(self._apply_policy(NAMED_POLICIES["save_nothing"], graph), seeds, leaves)

    def forward_part(self, graph: Graph) -> Graph:
        """Return the part that a call runs at once, which also outputs what backward needs."""
        count, deferred = len(self.forward.outputs), len(graph.inputs) > len(self.forward.inputs)
        kept = kept_values(graph) if deferred else []
        return Graph(self.forward.inputs, [*graph.outputs[:count], *kept], graph.updates)

    def _apply_policy(self, policy: Policy | Budget | None, graph: Graph) -> Graph:
        optimized = Pipeline(graph).optimize(self.rules).graph
        activations = Activations(optimized)
        if policy is None:
            marked = any(node.scope.phase is Phase.BLOCK for node in optimized.nodes)
            policy = NAMED_POLICIES["save_nothing" if marked else "save_all"]
        if not isinstance(policy, Budget):
            return recompute(activations, policy(activations, {}))

        def attempt(choice: Choice) -> tuple[Graph, int]:
            candidate = recompute(activations, choice)
            return candidate, self._peak_bytes(candidate)

        first = attempt(save_all(activations, {}))
        graph, peak = least_recomputation(
            activations, {}, first, attempt, lambda outcome: outcome[1] - policy.nbytes
        )
        if peak > policy.nbytes:
            raise MemoryError(f"{peak:,} bytes are needed, but the budget is {policy.nbytes:,}")
        return graph

    def _with_backward(self, results: Sequence[Tensor]) -> Backward:
        seeds, forward = {x: Tensor(*x.spec) for x in results}, self.forward
        with tape.tracing() as trace:
            grads = backprop(seeds)
        inputs, outputs = [*forward.inputs, *seeds.values()], [*forward.outputs, *grads.values()]
        graph = Graph(inputs, outputs, forward.updates, [*forward.nodes, *trace.nodes])
        return Backward(graph, seeds, list(grads))

    def _peak_bytes(self, graph: Graph) -> int:
        """Add up the bytes of the state, and of each part's arena and outputs."""
        now = self.forward_part(graph)
        parts = [now, graph] if len(graph.inputs) > len(now.inputs) else [now]
        tensors = {*graph.state(), *(x for part in parts for x in part.outputs)}
        arenas = (CompiledGraph.of(part, self.backend).plan.nbytes for part in parts)
        return sum(x.spec.nbytes({}) for x in tensors) + sum(arenas)
