"""The short causal convolution: each channel is a weighted sum of its last few values.

The weight is (taps, channels), and its last tap is the current token's. The state is the inputs of
the taps - 1 tokens before, the oldest first.
"""

import math
from collections.abc import Sequence

import numpy as np

from engine.graph.shapes import Sizes, Spec, concrete, fixed, require
from engine.graph.tensor import Gradients, Node, Tensor
from engine.ops.constants import literal
from engine.ops.elementwise import wide
from engine.ops.recurrence import Recurrence, empty_states, require_states
from engine.ops.views import broadcast, concatenate, zeros_like


class CausalConvOp(Recurrence):
    """The shapes that the convolution's forward and backward ops share."""

    def infer(self, states: Tensor, chunks: Tensor, weight: Tensor, x: Tensor) -> Sequence[Spec]:
        taps, channels = fixed(weight.shape)
        require(taps > 1 and x.shape[1:] == (channels,), "expected taps for each channel")
        require(weight.dtype == states.dtype, "wrong type of weight")
        require_states(states, chunks, (taps - 1) * channels, x)
        return [states.spec, x.spec]

    def flops(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> int:
        *_, weight, x = inputs
        return 2 * math.prod(concrete((x.shape[0], *weight.shape), sizes))


class CausalConv(CausalConvOp):
    """The forward op, which returns the states and the output."""

    def gradient(self, node: Node, _: None, grad: Tensor) -> Gradients:
        states, chunks, weight, x = node.inputs
        dx = CausalConvBackward()(zeros_like(states), chunks, weight, grad)[1]
        if not weight.requires_grad:
            return [None, None, None, dx]
        # A weight of 1 in one tap gives the inputs that this tap reads.
        one_hots = np.eye(fixed(weight.shape)[0], dtype=weight.dtype)[:, :, None]
        taps = (broadcast(literal(one_hot), weight.shape) for one_hot in one_hots)
        read = (self(zeros_like(states), chunks, tap, x)[1] for tap in taps)
        dweight = concatenate([(wide(grad) * wide(x)).sum(0, keepdim=True) for x in read])
        return [None, None, dweight, dx]


class CausalConvBackward(CausalConvOp):
    """The gradient of the convolution's input, from that of its output."""


def causal_conv(
    x: Tensor, weight: Tensor, chunks: Tensor, states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output and the updated states. A gradient flows only if `states` is None."""
    taps, channels = fixed(weight.shape)
    if states is None:
        states = empty_states(chunks, (taps - 1) * channels, x)
    states, output = CausalConv()(states, chunks, wide(weight), x)
    return output, states
