"""Gradients, as tensors in a trace or into `.grad`."""

from collections.abc import Mapping

from engine.graph import tape
from engine.graph.autodiff import pull_back
from engine.graph.graph import Graph, history
from engine.graph.shapes import require, volume
from engine.graph.tensor import Tensor
from engine.ops.constants import constant
from engine.ops.public import named
from engine.ops.views import broadcast


def gradients(output: Tensor, gradient: Tensor | None = None) -> dict[Tensor, Tensor]:
    """The gradient for each leaf that requires one and affects `output`, from its own."""
    if gradient is None:
        require(volume(output.shape) == (1, []), "only a scalar's gradient may be left out")
        gradient = broadcast(constant(1, output.dtype), output.shape)
    if not isinstance(gradient, Tensor):
        raise TypeError(f"the gradient must be a tensor, not {type(gradient).__name__}")
    require(gradient.shape == output.shape, "the gradient must have the tensor's shape")
    if not output.requires_grad:
        raise RuntimeError("this tensor does not depend on one that requires a gradient")
    with tape.no_grad():
        return pull_back({output: gradient.to(output.dtype)}, eager=True)


@named
def backward(output: Tensor, gradient: Tensor | None, divisor: Tensor | None = None) -> Tensor:
    def divided() -> dict[Tensor, Tensor]:
        found = gradients(output, gradient)
        return found if divisor is None else {x: grad / divisor for x, grad in found.items()}

    if tape.is_tracing():
        with tape.no_grad():
            for leaf, grad in divided().items():
                leaf.grad = _added(leaf.grad, grad).detach()  # each its own tensor
        return output
    # Traced and then run whole, so that the gradients nobody asked for are never computed.
    with tape.tracing(), tape.no_grad():
        found = divided()
    _refuse_stale(output, found)
    earlier = {leaf: leaf.grad for leaf in found}
    with tape.tracing(), tape.no_grad():
        totals = {leaf: _added(earlier[leaf], grad).detach() for leaf, grad in found.items()}
    tape.realize([*totals.values(), output])
    for leaf, total in totals.items():
        leaf.grad = total
    return output


def _added(total: Tensor | None, grad: Tensor) -> Tensor:
    return grad if total is None else total + grad


def _refuse_stale(output: Tensor, grads: Mapping[Tensor, Tensor]) -> None:
    nodes = history([output], lambda x: x.node)
    stale = {x for node in nodes for x in node.inputs if x.changed > node.order}
    if stale and not stale.isdisjoint(Graph([], list(grads.values()), {}).state()):
        raise RuntimeError(
            "the gradient needs a tensor that assign() or an optimizer has since changed"
        )
