"""An autograd engine that compiles its tape: trace, differentiate, optimise, plan, replay."""

from engine import ops
from engine.graph import tape
from engine.graph.tensor import Tensor
from engine.runtime import eager
from engine.runtime.eager import tensor

tape.install_executor(eager.realize)

__all__ = ["Tensor", "ops", "tensor"]
