"""An autograd engine that compiles its tape: trace, differentiate, optimize, plan, replay."""

from engine import host, ops  # noqa: F401  # host comes first, as it refuses Windows
from engine.graph import tape
from engine.graph.shapes import ShapeError
from engine.graph.tape import no_grad
from engine.graph.tensor import METHODS, Tensor
from engine.library.layers import Conv2d, Dropout, Embedding, LayerNorm, Linear, RMSNorm, Sequential
from engine.library.module import Module
from engine.library.optimizers import SGD, Adam, AdamW, clip_grad_norm
from engine.library.saving import load, save
from engine.library.scaling import LossScaler
from engine.ops.custom import custom_op
from engine.ops.noise import manual_seed
from engine.passes.binomial import optimal_checkpoints
from engine.runtime import eager
from engine.runtime.compiling import checkpoint, checkpoint_if, compile
from engine.runtime.eager import tensor
from engine.runtime.explaining import explain, trade_off

tape.realize = eager.realize
METHODS["tensor"] = tensor

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Conv2d",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "LossScaler",
    "Module",
    "RMSNorm",
    "Sequential",
    "ShapeError",
    "Tensor",
    "checkpoint",
    "checkpoint_if",
    "clip_grad_norm",
    "compile",
    "custom_op",
    "explain",
    "load",
    "manual_seed",
    "no_grad",
    "ops",
    "optimal_checkpoints",
    "save",
    "tensor",
    "trade_off",
]
