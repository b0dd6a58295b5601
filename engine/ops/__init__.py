"""Each op is defined once: its shape rule, its gradient and, unless primitive, its expansion."""

from functools import partial

from engine.graph.tensor import METHODS
from engine.ops import derivatives, elementwise, matmul, reduce, views
from engine.ops.activations import sigmoid, silu, swiglu
from engine.ops.elementwise import exp, log, sqrt, where
from engine.ops.matmul import linear

METHODS.update(
    {name: partial(elementwise.apply, name) for name in elementwise.FUNCTIONS},
    backward=derivatives.backward,
    cast=elementwise.cast,
    matmul=matmul.matmul,
    reshape=views.reshape,
    sum=reduce.total,
    transpose=views.transpose,
)

__all__ = ["exp", "linear", "log", "sigmoid", "silu", "sqrt", "swiglu", "where"]
