"""Autograd's entry points, which return gradients as tensors or accumulate them into `.grad`."""

from collections.abc import Mapping

from engine.graph import tape
from engine.graph.autodiff import backprop
from engine.graph.graph import Graph, ancestors
from engine.graph.shapes import require, volume
from engine.graph.tensor import Tensor
from engine.ops.constants import constant
from engine.ops.public import named_op
from engine.ops.views import broadcast


def gradients(output: Tensor, gradient: Tensor | None = None) -> dict[Tensor, Tensor]:
    """Return the gradient of `output` for each leaf that affects it and requires one."""
    if gradient is None:
        require(volume(output.shape) == (1, []), "only a scalar's gradient may be left out")
        gradient = broadcast(constant(1, output.dtype), output.shape)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"the gradient must be a tensor, not {type(gradient).__name__}")
    require(gradient.shape == output.shape, "the gradient must have the tensor's shape")
    if not output.requires_grad:
        raise RuntimeError("this tensor does not depend on one that requires a gradient")
    with tape.no_grad():
        return backprop({output: gradient.to(output.dtype)}, eager=True)


@named_op
def backward(output: Tensor, gradient: Tensor | None, divisor: Tensor | None = None) -> Tensor:
    def scaled_grads() -> dict[Tensor, Tensor]:
        grads = gradients(output, gradient)
        return grads if divisor is None else {x: grad / divisor for x, grad in grads.items()}

    if tape.is_tracing():
        with tape.no_grad():
            for leaf, grad in scaled_grads().items():
                leaf.grad = _accumulate(leaf.grad, grad).detach()  # each its own tensor
        return output
    # Traced and then run whole, so that the gradients nobody asked for are never computed.
    with tape.tracing(), tape.no_grad():
        grads = scaled_grads()
    _check_not_stale(output, grads)
    earlier = {leaf: leaf.grad for leaf in grads}
    with tape.tracing(), tape.no_grad():
        totals = {leaf: _accumulate(earlier[leaf], grad).detach() for leaf, grad in grads.items()}
    tape.realize([*totals.values(), output])
    for leaf, total in totals.items():
        leaf.grad = total
    return output


def _accumulate(total: Tensor | None, grad: Tensor) -> Tensor:
    return grad if total is None else total + grad


def _check_not_stale(output: Tensor, grads: Mapping[Tensor, Tensor]) -> None:
    nodes = ancestors([output], lambda x: x.node)
    stale = {x for node in nodes for x in node.inputs if x.assigned_at > node.order}
    if stale and not stale.isdisjoint(Graph([], list(grads.values()), {}).state()):
        raise RuntimeError("backward needs a tensor that assign() or step() has since changed")
