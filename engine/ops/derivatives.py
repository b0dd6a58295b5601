"""Gradients of a scalar, as tensors in a trace or into `.grad`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from engine.graph import tape
from engine.graph.autodiff import pull_back
from engine.graph.shapes import require
from engine.graph.tensor import Tensor
from engine.ops.constants import constant

# What `.grad` held before the trace, for each leaf whose `.grad` is now a traced tensor.
_set_aside: ContextVar[dict[Tensor, Tensor | None]] = ContextVar("set_aside")


def gradients(loss: Tensor) -> dict[Tensor, Tensor]:
    """The gradient for each leaf that requires one and affects `loss`."""
    require(loss.shape == (), f"only a scalar has a gradient, not {loss}")
    if not loss.requires_grad:
        raise RuntimeError("this tensor does not depend on one that requires a gradient")
    return pull_back({loss: constant(1, loss.dtype)}, eager=True)


def backward(loss: Tensor) -> Tensor:
    if tape.is_tracing():
        earlier = _set_aside.get()
        for leaf, grad in gradients(loss).items():
            if leaf not in earlier:
                earlier[leaf], leaf.grad = leaf.grad, None
            leaf.grad = grad if leaf.grad is None else leaf.grad + grad
        return loss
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


@contextmanager
def traced_gradients() -> Iterator[dict[Tensor, Tensor]]:
    """Allows `backward()` in a trace. On exit, what it left in `.grad` moves to the dictionary."""
    found: dict[Tensor, Tensor] = {}
    token = _set_aside.set({})
    try:
        yield found
    finally:
        for leaf, earlier in _set_aside.get().items():
            if leaf.grad is not None:
                found[leaf] = leaf.grad
            leaf.grad = earlier
        _set_aside.reset(token)
