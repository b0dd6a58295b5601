"""Reverse mode: walk the tape backwards, appending each op's gradient to it as more nodes."""

from engine.graph import tape
from engine.graph.graph import history
from engine.graph.tensor import Tensor


def pull_back(output: Tensor, seed: Tensor) -> dict[Tensor, Tensor]:
    """The gradient of sum(output * seed) for each leaf that requires one and affects it."""
    pending = {output: seed} if output.requires_grad else {}
    nodes = history([output], lambda tensor: tensor.node if tensor.requires_grad else None)
    with tape.no_grad():
        for node in reversed(nodes):
            grads = [pending.pop(tensor, None) for tensor in node.outputs]
            if all(grad is None for grad in grads):
                continue
            for tensor, grad in zip(node.inputs, node.op.gradient(node, *grads), strict=True):
                if grad is not None and tensor.requires_grad:
                    pending[tensor] = pending[tensor] + grad if tensor in pending else grad
    return pending
