"""An autograd engine that compiles its tape: trace, differentiate, optimise, plan, replay."""

from engine import ops
from engine.graph import tape
from engine.graph.tensor import Tensor
from engine.passes.binomial import optimal_checkpoints
from engine.runtime import eager
from engine.runtime.compiling import checkpoint, checkpoint_if, compile, trade_off
from engine.runtime.eager import tensor

tape.install_executor(eager.realize)

__all__ = [
    "Tensor",
    "checkpoint",
    "checkpoint_if",
    "compile",
    "ops",
    "optimal_checkpoints",
    "tensor",
    "trade_off",
]
