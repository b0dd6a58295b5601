"""Ops whose gradient is supplied as a function, instead of derived from how they are computed."""

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import wraps
from typing import Any

from engine.graph.shapes import ShapeError, broadcasts_to
from engine.graph.tensor import Gradients, Layout, Node, Op, Tensor
from engine.ops.elementwise import detach
from engine.ops.public import named_op
from engine.ops.views import unbroadcast


class CustomGradient(Op):
    """The identity on its first input. `rule(grad, output, *others)` gives the gradients."""

    rule: Callable[..., Gradients] = field(compare=False, repr=False)

    layout = Layout.ANY

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [None, *self.rule(grad, *node.outputs, *node.inputs[1:])]

    def expand(self, value: Tensor, *sources: Tensor) -> Sequence[Tensor]:
        return [value]


def custom_op(
    forward: Callable[..., Tensor], gradient: Callable[..., Tensor | Gradients]
) -> Callable[..., Tensor]:
    """Make an op that computes `forward(*inputs, **settings)` and has a custom gradient.

    `gradient(grad, output, *inputs, **settings)` returns a gradient, or None, for each input. Both
    functions are written in ops.
    """
    name = getattr(forward, "__name__", "custom_op")

    def conform(grad: Tensor | None, x: Tensor) -> Tensor | None:
        if not isinstance(grad, Tensor | None):
            raise TypeError(f"a gradient of {name} must be a tensor, not {type(grad).__name__}")
        if grad is not None and not broadcasts_to(x.shape, grad.shape):
            raise ShapeError(f"{name}'s gradient is {grad.spec}, which does not fit its {x.spec}")
        return None if grad is None else unbroadcast(grad, x.shape).to(x.dtype)

    @wraps(forward)
    def op(*inputs: Tensor, **settings: Any) -> Tensor:
        def rule(*tensors: Tensor) -> Gradients:
            returned = gradient(*tensors, **settings)
            grads = returned if isinstance(returned, Sequence) else [returned]
            if len(grads) != len(inputs):
                raise ValueError(f"{name} has {len(inputs)} inputs, and got {len(grads)} gradients")
            return list(map(conform, grads, inputs))

        if not all(isinstance(x, Tensor) for x in inputs):
            raise TypeError(f"{name}() takes tensors by position, and anything else by name")
        output = forward(*(detach(x) if x.requires_grad else x for x in inputs), **settings)
        if not isinstance(output, Tensor):
            raise TypeError(f"{name}() must return one tensor, not {type(output).__name__}")
        if output.requires_grad:
            raise ValueError(f"{name}() uses a tensor that requires a gradient; make it an input")
        return CustomGradient(rule)(output, *inputs)[0]

    op.__name__ = name
    return named_op(op)
