"""Reverse-mode autodiff, which walks the tape backwards and appends gradients as more nodes."""

from collections.abc import Mapping

from engine.graph import tape
from engine.graph.graph import ancestors
from engine.graph.tensor import Node, Tensor


def backprop(seeds: Mapping[Tensor, Tensor], *, eager: bool = False) -> dict[Tensor, Tensor]:
    """Propagate `seeds`, the gradients of some tensors, back to the leaves that require one.

    A tensor with data counts as a leaf, unless `eager` asks to continue through its history.
    """

    def source(x: Tensor) -> Node | None:
        return (x.node if eager else x.producer) if x.requires_grad and not x.is_leaf else None

    pending = {x: seed for x, seed in seeds.items() if x.requires_grad}
    assigned = trace.assignments if (trace := tape.trace.get()) else {}
    with tape.no_grad(), tape.in_scope(tape.BACKWARD):
        for node in reversed(ancestors(seeds, source)):
            grads = [pending.pop(tensor, None) for tensor in node.outputs]
            if all(grad is None for grad in grads):
                continue
            # The gradient is that of the inputs as they were, whatever has been assigned since.
            suspended = {x: assigned.pop(x) for x in node.inputs if x in assigned}
            results = node.op.gradient(node, *grads)
            assigned.update(suspended)
            for tensor, needed, grad in zip(node.inputs, node.needs_grad, results, strict=True):
                if grad is not None and needed and tensor.requires_grad:
                    pending[tensor] = pending[tensor] + grad if tensor in pending else grad
    return pending
