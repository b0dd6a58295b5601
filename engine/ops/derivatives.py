"""Gradients of a scalar, as tensors in a trace or into `.grad` when eager."""

from engine.graph import tape
from engine.graph.autodiff import pull_back
from engine.graph.shapes import require
from engine.graph.tensor import Tensor
from engine.ops.constants import constant


def gradients(loss: Tensor) -> dict[Tensor, Tensor]:
    """The gradient for each leaf that requires one and affects `loss`."""
    require(loss.shape == (), f"only a scalar has a gradient, not {loss}")
    if not loss.requires_grad:
        raise RuntimeError("this tensor does not depend on one that requires a gradient")
    return pull_back(loss, constant(1, loss.dtype))


def backward(loss: Tensor) -> Tensor:
    # Traced and then run whole, so that the gradients nobody asked for are never computed.
    with tape.tracing(), tape.no_grad():
        totals = {
            leaf: grad if leaf.grad is None else leaf.grad + grad
            for leaf, grad in gradients(loss).items()
        }
    tape.realize([*totals.values(), loss])
    for leaf, total in totals.items():
        leaf.grad = Tensor(total.shape, total.dtype, data=total.data)
    return loss
