"""A call of a user's function, traced together with its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from engine.graph import tape
from engine.graph.autodiff import pull_back
from engine.graph.graph import Graph
from engine.graph.tape import Phase
from engine.graph.tensor import Tensor
from engine.ops.assigning import undo_unless
from engine.passes import Pipeline
from engine.passes.budget import least_recomputation
from engine.passes.policies import NAMED, Budget, Policy, save_all
from engine.passes.recompute import Activations, Choice, kept_values, recompute
from engine.passes.rules import Rule
from engine.runtime.eager import device_of
from engine.runtime.nests import tensors_in, with_tensors
from engine.runtime.program import Blueprint

Arguments = tuple[Sequence[Any], dict[str, Any]]


class Backward(NamedTuple):
    """A call's graph, with more inputs and outputs: from `seeds` to the gradients of `leaves`."""

    graph: Graph
    seeds: dict[Tensor, Tensor]  # each result's gradient
    leaves: list[Tensor]


class TracedCall:
    """The inputs of `graph` are the tensor arguments, each `.grad` that is read, and the fetches.

    Its outputs are the deliveries, the results, and each `.grad` that is set. If the function
    leaves `backward()` to its caller, `graph` goes on with the backward pass.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        policy: Policy | Budget | None,
        rules: Sequence[Rule] = (),
    ):
        given, self.rules = tensors_in(arguments), rules
        self.stand_ins = [Tensor(*x.spec, requires_grad=x.requires_grad) for x in given]
        for stand_in, x in zip(self.stand_ins, given, strict=True):
            stand_in.grad = None if x.grad is None else Tensor(*x.spec)
        self.forward = self._traced(function, with_tensors(arguments, self.stand_ins))
        self.state = self.forward.state()
        self.backend = device_of([*given, *self.state])
        before = self.trace.required_before
        self._required = {x: before.get(x, x.requires_grad) for x in self.state}
        self.required_after = {x: x.requires_grad for x in before}
        self.differentiable = [x for x in self.results if x.requires_grad]
        self.backward: Backward | None = None
        if self.differentiable and not any(x.scope is tape.BACKWARD for x in self.forward.nodes):
            self.traced, seeds, leaves = self._with_backward(self.differentiable)
            self.graph = self._applying(policy, self.traced)
            self.backward = Backward(self.graph, seeds, leaves)
        else:
            self.traced, self.graph = self.forward, self._applying(policy, self.forward)

    def _traced(self, function: Callable[..., Any], arguments: Arguments) -> Graph:
        with tape.tracing() as trace:
            returned = function(*arguments[0], **arguments[1])
            latest = (trace.assignments.get(x, x) for x in tensors_in(returned))
            self.trace, self.returned = trace, with_tensors(returned, latest)
            self._keep_lasting_effects()
            if trace.checks and trace.assignments:
                undo_unless(reduce(and_, trace.checks), trace, {})
        self.results = tensors_in(self.returned)
        inputs = tensors_in([self.stand_ins, trace.grads_read, list(trace.fetches)])
        grads = [x for x in trace.grads_set.values() if x is not None]
        outputs = [*(x for x, _ in trace.deliveries), *self.results, *grads]
        return Graph(inputs, outputs, trace.assignments, trace.nodes)

    def _keep_lasting_effects(self) -> None:
        """What was done to the function's own intermediate tensors ends with it."""
        trace, assigned = self.trace, self.trace.assignments
        if assigned.keys() & set(self.stand_ins):
            raise ValueError("assign() works on a tensor that is closed over, not on an argument")
        if trace.made & {*assigned, *trace.grads_set}:
            raise ValueError("make a tensor that changes or has a gradient outside of the function")
        changed = {x: grad for x, grad in trace.grads_read.items() if grad in assigned}
        lasting = {x for x in (*assigned, *trace.grads_set, *changed) if x.data} | {*self.stand_ins}
        trace.grads_set = {
            x: None if grad is None else assigned.get(grad, grad)
            for x, grad in (changed | trace.grads_set).items()
            if x in lasting
        }
        trace.assignments = {x: value for x, value in assigned.items() if x in lasting}

    def holds(self, arguments: Sequence[Tensor]) -> bool:
        """Whether tracing the function on these arguments would give the same graph now."""
        real = dict(zip(self.stand_ins, arguments, strict=True))
        return (
            all(ask() == answer for ask, answer in self.trace.assumptions)
            and all(x.requires_grad == required for x, required in self._required.items())
            and all(
                (real.get(x, x).grad is None) == (grad is None)
                for x, grad in self.trace.grads_read.items()
            )
        )

    def differentiated(self, results: Sequence[Tensor]) -> Backward:
        """For only some results, computing all that it needs again."""
        backward = self._with_backward(results)
        return backward._replace(graph=self._applying(NAMED["save_nothing"], backward.graph))

    def replayed_part(self, graph: Graph) -> Graph:
        """What a call runs at once. It also gives the values that a later backward pass needs."""
        count, deferred = len(self.forward.outputs), len(graph.inputs) > len(self.forward.inputs)
        kept = kept_values(graph) if deferred else []
        return Graph(self.forward.inputs, [*graph.outputs[:count], *kept], graph.updates)

    def _applying(self, policy: Policy | Budget | None, graph: Graph) -> Graph:
        optimised = Pipeline(graph).optimise(self.rules).graph
        activations = Activations(optimised)
        if policy is None:
            marked = any(node.scope.phase is Phase.BLOCK for node in optimised.nodes)
            policy = NAMED["save_nothing" if marked else "save_all"]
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
            raise MemoryError(f"it needs {peak:,} bytes, and the budget is {policy.nbytes:,}")
        return graph

    def _with_backward(self, results: Sequence[Tensor]) -> Backward:
        seeds, forward = {x: Tensor(*x.spec) for x in results}, self.forward
        with tape.tracing() as trace:
            found = pull_back(seeds)
        inputs, outputs = [*forward.inputs, *seeds.values()], [*forward.outputs, *found.values()]
        graph = Graph(inputs, outputs, forward.updates, [*forward.nodes, *trace.nodes])
        return Backward(graph, seeds, list(found))

    def _peak_bytes(self, graph: Graph) -> int:
        """The state, and each part's arena and the tensors that it returns."""
        now = self.replayed_part(graph)
        parts = [now, graph] if len(graph.inputs) > len(now.inputs) else [now]
        tensors = {*graph.state(), *(x for part in parts for x in part.outputs)}
        arenas = (Blueprint.of(part, self.backend).plan.nbytes for part in parts)
        return sum(x.spec.nbytes({}) for x in tensors) + sum(arenas)
