"""Reverse mode: walk the tape backwards, appending each op's gradient to it as more nodes."""

from collections.abc import Mapping

from engine.graph import tape
from engine.graph.graph import history
from engine.graph.tensor import Node, Tensor


def pull_back(seeds: Mapping[Tensor, Tensor], *, eager: bool = False) -> dict[Tensor, Tensor]:
    """From the gradients of some tensors, those of the leaves that require one and affect them.

    A tensor with data counts as a leaf, unless `eager` asks to go on through its history.
    """

    def source(x: Tensor) -> Node | None:
        return (x.node if eager else x.producer) if x.requires_grad and not x.is_leaf else None

    pending = {x: seed for x, seed in seeds.items() if x.requires_grad}
    assigned = trace.assignments if (trace := tape.trace.get()) else {}
    with tape.no_grad(), tape.within(tape.BACKWARD):
        for node in reversed(history(seeds, source)):
            grads = [pending.pop(tensor, None) for tensor in node.outputs]
            if all(grad is None for grad in grads):
                continue
            # The gradient is that of the inputs as they were, whatever has been assigned since.
            since = {x: assigned.pop(x) for x in node.inputs if x in assigned}
            found = node.op.gradient(node, *grads)
            assigned.update(since)
            for tensor, tracked, grad in zip(node.inputs, node.tracked, found, strict=True):
                if grad is not None and tracked and tensor.requires_grad:
                    pending[tensor] = pending[tensor] + grad if tensor in pending else grad
    return pending
