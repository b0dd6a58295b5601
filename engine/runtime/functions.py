"""A call of a user's function: traced with its backward pass, and replayed among eager tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine.graph import tape
from engine.graph.autodiff import pull_back
from engine.graph.graph import Graph, Rewrite, history
from engine.graph.tape import Phase
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.derivatives import traced_gradients
from engine.ops.views import zeros_like
from engine.passes import OPTIMISING, transform
from engine.passes.budget import least_recomputation
from engine.passes.policies import NAMED, Budget, Policy, save_all
from engine.passes.recompute import Activations, Choice, kept_values, recompute
from engine.runtime.eager import device_of, upload
from engine.runtime.program import Blueprint, Program


class Arguments(NamedTuple):
    positional: Sequence[Any]
    named: Mapping[str, Any]

    @property
    def values(self) -> list[Any]:
        return [*self.positional, *self.named.values()]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in self.values if isinstance(x, Tensor)]

    def stand_ins(self) -> "Arguments":
        def empty(x: Any) -> Any:
            return Tensor(*x.spec, requires_grad=x.requires_grad) if isinstance(x, Tensor) else x

        return Arguments(
            [*map(empty, self.positional)], {k: empty(x) for k, x in self.named.items()}
        )


class TracedCall:
    """One graph, from `inputs` and `seeds` to the results and the gradients of `leaves`.

    `seeds` are the results' gradients. A function that calls `backward()` itself has none.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, policy: Policy | Budget | None
    ):
        stand_ins = arguments.stand_ins()
        self.inputs = stand_ins.tensors
        with tape.tracing() as updates:
            with traced_gradients() as gradients:
                returned = function(*stand_ins.positional, **stand_ins.named)
            results, self.arrange = _flattened(returned)
            open_ends = [] if gradients else [x for x in results if x.requires_grad]
            seeds = {x: Tensor(*x.spec) for x in open_ends}
            gradients = gradients or pull_back(seeds)
        self.count, self.leaves = len(results), list(gradients)
        self.seeds = {results.index(x): seed for x, seed in seeds.items()}
        self.twins = [results.index(x) for x in results]  # a tensor may be returned twice
        graph = Graph([*self.inputs, *seeds.values()], [*results, *gradients.values()], updates)
        self.backend = device_of([*arguments.tensors, *graph.state()])
        self.graph = self._applying(policy, transform(graph, OPTIMISING))

    def _applying(self, policy: Policy | Budget | None, graph: Graph) -> Graph:
        activations = Activations(graph)
        if policy is None:
            marked = any(node.scope.phase is Phase.BLOCK for node in graph.nodes)
            policy = NAMED["save_nothing" if marked else "save_all"]
        if not isinstance(policy, Budget):
            return recompute(activations, policy(activations, {}))

        def attempt(choice: Choice) -> tuple[Graph, int]:
            candidate = recompute(activations, choice)
            state = sum(x.spec.nbytes({}) for x in candidate.state())
            return candidate, state + Blueprint.of(candidate, self.backend).plan.nbytes

        graph, peak = least_recomputation(
            activations,
            {},
            attempt(save_all(activations, {})),
            attempt,
            lambda outcome: outcome[1] - policy.nbytes,
        )
        if peak > policy.nbytes:
            raise MemoryError(f"it needs {peak:,} bytes, and the budget is {policy.nbytes:,}")
        return graph


def _flattened(returned: object) -> tuple[list[Tensor], Callable[[list[Tensor]], Any]]:
    """The tensors in a result, and the function that puts others in their place."""
    match returned:
        case None:
            return [], lambda tensors: None
        case Tensor():
            return [returned], lambda tensors: tensors[0]
        case tuple() | list() if all(isinstance(x, Tensor) for x in returned):
            return list(returned), getattr(returned, "_make", type(returned))
    raise TypeError(f"expected a tensor, a tuple of them or None as the result, not {returned!r}")


@dataclass(frozen=True, eq=False)
class _Called(Op):
    """A replayed call on the eager tape. Its gradient is the rest of the call's graph."""

    call: TracedCall
    known: Mapping[Tensor, Tensor]  # the arguments and the kept values

    def gradient(self, node: Node, *grads: Tensor | None) -> Gradients:
        call, new = self.call, Rewrite(self.call.graph)
        new.replaced.update(self.known)
        for seed, grad in zip(call.seeds.values(), grads, strict=True):
            new.replaced[seed] = zeros_like(seed) if grad is None else grad
        wanted = call.graph.outputs[call.count :]
        for step in history(wanted, lambda x: None if x in self.known else x.producer):
            new.keep(step)
        return [new[x] for x in wanted]


class Replay:
    def __init__(self, call: TracedCall):
        self.call, graph = call, call.graph
        results, gradients = graph.outputs[: call.count], graph.outputs[call.count :]
        self.extras = kept_values(graph) if call.seeds else gradients
        forward = Graph(call.inputs, [*results, *self.extras], graph.updates)
        self.program = Program.alone(forward, call.backend)

    def __call__(self, arguments: Sequence[Tensor]) -> Any:
        call = self.call
        values = [upload(x, call.backend) for x in self.program(*(x.numpy() for x in arguments))]
        results, extras = values[: call.count], values[call.count :]
        given = dict(zip(call.inputs, arguments, strict=True))
        leaves = [given.get(x, x) for x in call.leaves]
        if call.seeds:
            op = _Called(call, given | dict(zip(self.extras, extras, strict=True)))
            node = Node(op, leaves, [seed.spec for seed in call.seeds.values()])
            for position, output in zip(call.seeds, node.outputs, strict=True):
                output.data, output.requires_grad = results[position].data, True
                results[position] = output
        else:
            for leaf, gradient in zip(leaves, extras, strict=True):
                if leaf.node is not None:
                    raise RuntimeError("backward() stops at a compiled function's arguments")
                leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient
        return call.arrange([results[position] for position in call.twins])
