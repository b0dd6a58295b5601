"""Gradients of a scalar, as tensors in a trace or into `.grad`."""

from collections.abc import Iterator, Mapping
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
        for leaf, grad in gradients(loss).items():
            _set_aside.get().setdefault(leaf, leaf.grad)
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
def traced_grads(start: Mapping[Tensor, Tensor | None]) -> Iterator[dict[Tensor, Tensor | None]]:
    """Within it, `.grad` may hold traced tensors, at first those of `start`.

    On exit every `.grad` is put back, and the dictionary holds those that had changed.
    """
    earlier, changed = {x: x.grad for x in start}, dict[Tensor, Tensor | None]()
    token = _set_aside.set(earlier)
    for x, grad in start.items():
        x.grad = grad
    try:
        yield changed
    finally:
        for x, grad in earlier.items():
            if x.grad is not start.get(x, grad):
                changed[x] = x.grad
            x.grad = grad
        _set_aside.reset(token)
