"""A call of a user's function, traced together with its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from engine.graph import tape
from engine.graph.autodiff import pull_back
from engine.graph.graph import Graph
from engine.graph.tape import Phase
from engine.graph.tensor import Tensor
from engine.ops.derivatives import traced_grads
from engine.passes import OPTIMISING, transform
from engine.passes.budget import least_recomputation
from engine.passes.policies import NAMED, Budget, Policy, save_all
from engine.passes.recompute import Activations, Choice, kept_values, recompute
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
    """The inputs of `graph` are the tensor arguments, and then the `.grad` of each of `graded`.

    Its outputs are the results, and then the values of `new_grads` that are not None. If the
    function leaves `backward()` to its caller, `graph` is that of `backward`.
    """

    @staticmethod
    def of(
        function: Callable[..., Any],
        arguments: Arguments,
        policy: Policy | Budget | None,
        captured: list[Tensor],
    ) -> TracedCall:
        """Adds the tensors that `function` closes over to `captured`."""
        call = TracedCall(function, arguments, captured)
        found = [x for x in (*call.forward.state(), *call.new_grads) if x.data is not None]
        unknown = [x for x in dict.fromkeys(found) if x not in captured]
        captured += unknown
        if any(x.grad is not None for x in unknown):  # it was traced as a constant
            call = TracedCall(function, arguments, captured)
        call._finish(policy)
        return call

    def __init__(self, function: Callable[..., Any], arguments: Arguments, captured: list[Tensor]):
        given = tensors_in(arguments)
        self.stand_ins = [Tensor(*x.spec, requires_grad=x.requires_grad) for x in given]
        holders = zip([*self.stand_ins, *captured], [*given, *captured], strict=True)
        grads = {x: None if real.grad is None else Tensor(*x.spec) for x, real in holders}
        self.graded = [x for x, grad in grads.items() if grad is not None]
        positional, named = with_tensors(arguments, self.stand_ins)
        with tape.tracing() as updates, traced_grads(grads) as self.new_grads:
            self.returned = function(*positional, **named)
        if updates.keys() & set(self.stand_ins):
            raise ValueError("assign() works on a tensor that is closed over, not on an argument")
        self.results = tensors_in(self.returned)
        self.differentiable = [x for x in self.results if x.requires_grad]
        inputs = tensors_in([self.stand_ins, grads])
        outputs = [*self.results, *(x for x in self.new_grads.values() if x is not None)]
        self.graph = self.forward = Graph(inputs, outputs, updates)
        self.backend = device_of([*given, *self.forward.state()])
        self.backward: Backward | None = None

    def differentiated(self, results: Sequence[Tensor], policy: Policy | Budget | None) -> Backward:
        seeds, forward = {x: Tensor(*x.spec) for x in results}, self.forward
        with tape.tracing():
            found = pull_back(seeds)
        inputs, outputs = [*forward.inputs, *seeds.values()], [*forward.outputs, *found.values()]
        graph = self._applying(policy, Graph(inputs, outputs, forward.updates))
        return Backward(graph, seeds, list(found))

    def replayed_part(self, graph: Graph) -> Graph:
        """What a call runs at once. It also gives the values that a later backward pass needs."""
        count, deferred = len(self.forward.outputs), len(graph.inputs) > len(self.forward.inputs)
        kept = kept_values(graph) if deferred else []
        return Graph(self.forward.inputs, [*graph.outputs[:count], *kept], graph.updates)

    def _finish(self, policy: Policy | Budget | None) -> None:
        if self.differentiable and not any(x.scope is tape.BACKWARD for x in self.forward.nodes):
            self.backward = self.differentiated(self.differentiable, policy)
            self.graph = self.backward.graph
        else:
            self.graph = self._applying(policy, self.forward)

    def _applying(self, policy: Policy | Budget | None, graph: Graph) -> Graph:
        activations = Activations(transform(graph, OPTIMISING))
        if policy is None:
            marked = any(node.scope.phase is Phase.BLOCK for node in graph.nodes)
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

    def _peak_bytes(self, graph: Graph) -> int:
        """The state, and each part's arena and the tensors that it returns."""
        now = self.replayed_part(graph)
        parts = [now, graph] if len(graph.inputs) > len(now.inputs) else [now]
        tensors = {*graph.state(), *(x for part in parts for x in part.outputs)}
        arenas = (Blueprint.of(part, self.backend).plan.nbytes for part in parts)
        return sum(x.spec.nbytes({}) for x in tensors) + sum(arenas)
