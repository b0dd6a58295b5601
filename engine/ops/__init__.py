"""The ops, each with a shape rule, a gradient and, unless primitive, an expansion into others.

An op that `torch.nn.functional` also has takes its name, argument order and defaults.
"""

from functools import partial

from engine.graph.tensor import METHODS
from engine.ops import assigning, autograd, elementwise, reduce, selection, views
from engine.ops.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    mish,
    relu,
    sigmoid,
    silu,
    silu_mul,
    softmax,
    softplus,
    swiglu,
    tanh,
)
from engine.ops.dot_product import scaled_dot_product_attention
from engine.ops.elementwise import clamp, cos, exp, log, sin, sqrt, where
from engine.ops.images import adaptive_avg_pool2d, avg_pool2d, conv2d, interpolate, max_pool2d
from engine.ops.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    masked_cross_entropy,
    mse_loss,
    ppo_clipped_policy,
    smooth_l1_loss,
)
from engine.ops.matmul import linear, matmul
from engine.ops.noise import dropout
from engine.ops.norm import add_rms_norm, layer_norm, rms_norm
from engine.ops.reduce import logsumexp
from engine.ops.rotary import rope
from engine.ops.selection import embedding, gather
from engine.ops.views import concatenate

METHODS.update(
    {name: partial(elementwise.apply, name) for name in elementwise.FUNCTIONS},
    amax=reduce.amax,
    amin=reduce.amin,
    argmax=reduce.argmax,
    assign=assigning.assign,
    backward=autograd.backward,
    cast=elementwise.cast,
    detach=elementwise.detach,
    flatten=views.flatten,
    index=selection.index,
    matmul=matmul,
    mean=reduce.mean,
    permute=views.permute,
    power=elementwise.power,
    reshape=views.reshape,
    sum=reduce.sum_,
    transpose=views.transpose,
)

__all__ = [
    "adaptive_avg_pool2d",
    "add_rms_norm",
    "avg_pool2d",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "clamp",
    "concatenate",
    "conv2d",
    "cos",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "exp",
    "gather",
    "gelu",
    "interpolate",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log",
    "log_softmax",
    "logsumexp",
    "masked_cross_entropy",
    "matmul",
    "max_pool2d",
    "mish",
    "mse_loss",
    "ppo_clipped_policy",
    "relu",
    "rms_norm",
    "rope",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "silu_mul",
    "sin",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "sqrt",
    "swiglu",
    "tanh",
    "where",
]
