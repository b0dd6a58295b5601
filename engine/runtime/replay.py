"""Running a traced call among eager tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.graph.graph import Rewrite, history
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.passes.policies import NAMED
from engine.runtime.eager import upload
from engine.runtime.nests import with_tensors
from engine.runtime.program import Program
from engine.runtime.traced_call import TracedCall


@dataclass(frozen=True, eq=False)
class _Called(Op):
    """A replayed call on the eager tape. Its gradient is the rest of the call's graph."""

    call: TracedCall
    known: Mapping[Tensor, Tensor]  # the inputs and the kept values
    sources: Sequence[Tensor]  # what the node's inputs are in the graph

    def gradient(self, node: Node, *grads: Tensor | None) -> Gradients:
        call, pairs = self.call, zip(self.call.differentiable, grads, strict=True)
        used = {result: grad for result, grad in pairs if grad is not None}
        backward = call.backward
        if backward is None or len(used) < len(backward.seeds):
            # Zeros would not do for an unused result, whose slope may be infinite.
            backward = call.differentiated(list(used), NAMED["save_nothing"])
        new, wanted = Rewrite(backward.graph), backward.graph.outputs[len(call.forward.outputs) :]
        new.replaced |= {**self.known, **{backward.seeds[x]: grad for x, grad in used.items()}}
        for step in history(wanted, lambda x: None if x in self.known else x.producer):
            if backward.graph.updates.keys() & step.inputs:
                raise RuntimeError("the gradient needs a tensor that assign() has since changed")
            new.keep(step)
        found = dict(zip(backward.leaves, wanted, strict=True))
        return [new[found[x]] if x in found else None for x in self.sources]


class Replay:
    def __init__(self, call: TracedCall):
        self.call, self.graph = call, call.replayed_part(call.graph)
        self.program = Program.alone(self.graph, call.backend)
        self.sources = [x for x in (*call.stand_ins, *call.forward.state()) if x.requires_grad]

    def __call__(self, arguments: Sequence[Tensor]) -> Any:
        call, graph = self.call, self.graph
        real = dict(zip(call.stand_ins, arguments, strict=True))
        holders = [real.get(x, x) for x in call.graded]
        inputs = [*arguments, *(x.grad for x in holders if x.grad is not None)]
        outputs = (upload(x, call.backend) for x in self.program(*(x.numpy() for x in inputs)))

        results = {x: next(outputs) for x in call.results}
        for holder, grad in call.new_grads.items():
            if (leaf := real.get(holder, holder)).node is not None:
                raise RuntimeError("backward() stops at a compiled function's arguments")
            leaf.grad = None if grad is None else next(outputs)
        if call.differentiable:
            kept = graph.outputs[len(call.forward.outputs) :]
            known = dict(zip([*graph.inputs, *kept], [*inputs, *outputs], strict=True))
            sources = [real.get(x, x) for x in self.sources]
            node = Node(_Called(call, known, self.sources), sources, call.differentiable)
            for result, output in zip(call.differentiable, node.outputs, strict=True):
                output.data, output.requires_grad = results[result].data, True
                results[result] = output
        return with_tensors(call.returned, results.values())
