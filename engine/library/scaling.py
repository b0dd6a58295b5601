"""Loss scaling for a user's network."""

import math
from functools import reduce
from operator import and_
from typing import Any

from engine.graph import dtypes, tape
from engine.graph.tensor import Tensor
from engine.library.optimizers import Optimizer
from engine.ops import autograd
from engine.ops.assigning import undo_unless
from engine.ops.elementwise import wide
from engine.ops.host import all_true, host_callback, host_scalar
from engine.train import scaler


class LossScaler(scaler.LossScaler):
    """A loss scaler for float32 parameters that are cast to float16 where they are used."""

    def __init__(self, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        if not (self.scale > 0 and self.growth_factor > 1 > self.backoff_factor > 0):
            raise ValueError("expected scale > 0, and growth_factor > 1 > backoff_factor > 0")

    def backward(self, loss: Tensor) -> None:
        """Backpropagate `loss` times `scale`, and accumulate the unscaled gradients."""
        loss = wide(loss)
        scale = host_scalar(lambda: self.scale, loss.dtype, loss)
        autograd.backward(loss * scale, None, divisor=scale)

    @tape.no_grad()
    def step(self, *optimizers: Optimizer) -> None:
        """Step the optimizers unless a gradient overflowed, and update the scale either way."""
        grads = [x.grad for one in optimizers for x in one.parameters if x.grad is not None]
        if not grads:
            raise ValueError("no parameter has a gradient; call backward() first")
        if any(grad.dtype == dtypes.float16 for grad in grads):
            raise TypeError("a float16 parameter cannot hold its small gradients; make it float32")
        finite = reduce(and_, (all_true(abs(grad) < math.inf) for grad in grads))
        trace = tape.trace.get()
        earlier = dict(trace.assignments) if trace else {}
        if trace or finite.item():
            for optimizer in optimizers:
                optimizer.step()
        if trace:
            undo_unless(finite, trace, earlier)
        host_callback(~finite, self.record)
