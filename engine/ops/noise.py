"""Dropout whose mask is a pure function of its inputs, so that it is never stored."""

import math
from collections.abc import Sequence

import numpy as np

from engine.graph import dtypes
from engine.graph.shapes import Spec, fixed, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import NOISE_RANGE, apply, as_float, where
from engine.ops.host import host_scalar
from engine.ops.public import public

generator = np.random.default_rng()  # for users' networks; a run has `engine.seeds`


def manual_seed(seed: int) -> None:
    """Seed the generator that initializes layers' weights and draws dropout masks."""
    generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state


class Dropout(Op):
    """Dropout whose mask is a hash of each row's key, the column and this dropout's `site`."""

    probability: float
    site: int

    def infer(self, x: Tensor, keys: Tensor) -> Sequence[Spec]:
        require(x.ndim == 2 and keys.spec == (x.shape[:1], dtypes.int32), "expected a key per row")
        return [x.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        return [self(grad, node.inputs[1])[0], None]

    def expand(self, x: Tensor, keys: Tensor) -> Sequence[Tensor]:
        noise = apply("noise", keys.reshape(x.shape[0], 1), self.site, arange(x.shape[1]))
        return [where(noise < round(self.probability * NOISE_RANGE), 0, x / (1 - self.probability))]


def keyed_dropout(x: Tensor, keys: Tensor, probability: float, site: int) -> Tensor:
    return Dropout(probability, site)(x, keys)[0]


@public
def dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero elements with probability `p`. Every call draws a new mask, even when compiled."""
    if not 0 <= p <= 1:
        raise ValueError(f"the probability of dropout must be from 0 to 1, not {p}")
    if not training or p in (0, 1):
        return input * 0.0 if training and p else input
    *others, columns = fixed(input.shape) or (1,)
    rows = math.prod(others)
    first_key = host_scalar(lambda: int(generator.integers(2**31 - rows)), dtypes.int32, input)
    keys = first_key + arange(rows)
    return keyed_dropout(as_float(input).reshape(rows, columns), keys, p, 0).reshape(input.shape)
