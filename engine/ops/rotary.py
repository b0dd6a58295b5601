"""Rotary position embedding, in the half-split form of Hugging Face checkpoints."""

from collections.abc import Sequence

import numpy as np

from engine.graph.dtypes import widened
from engine.graph.shapes import Spec, broadcasts_to, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops import elementwise
from engine.ops.constants import literal
from engine.ops.public import public
from engine.ops.views import concatenate, halves, split


class Rope(Op):
    """RoPE on the first 2 n values of each head of x (tokens, heads * size), by n angles."""

    size: int
    inverse: bool = False

    def infer(self, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Spec]:
        require(x.ndim == cos.ndim == 2 and x.shape[0] == cos.shape[0], "expected a row per token")
        require(static(x.shape[1]) % self.size == 0, "expected whole heads")
        require(2 * static(cos.shape[1]) <= self.size, "there are too many angles")
        require(cos.spec == sin.spec and cos.dtype == widened(x.dtype), "wrong type of angles")
        return [x.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        _, cos, sin = node.inputs
        return [Rope(self.size, not self.inverse)(grad, cos, sin)[0], None, None]

    def expand(self, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        tokens, half = cos.shape[0], static(cos.shape[1])
        heads = x.reshape(tokens, static(x.shape[1]) // self.size, self.size)
        rotary, *passthrough = split(heads, [n for n in (2 * half, self.size - 2 * half) if n])
        cos, sin = cos.reshape(tokens, 1, half), sin.reshape(tokens, 1, half)
        parts = _rotate(rotary, cos, -sin if self.inverse else sin)
        return [concatenate([*parts, *passthrough], -1).reshape(*x.shape)]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    a, b = halves(x)
    return [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)]


def turns_whole_heads(node: Node) -> bool:
    """Return whether a node is a RoPE of whole heads, the only kind that the CPU's kernel runs."""
    return isinstance(node.op, Rope) and node.op.size == 2 * node.inputs[1].shape[1]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int | None = None) -> Tensor:
    return Rope(head_dim or 2 * static(cos.shape[1]))(x, cos, sin)[0]


@public
def rope(input: Tensor, positions: Tensor, base: float = 10000.0) -> Tensor:
    """Rotate each head, the last axis, by `positions`, which broadcasts to the other axes."""
    fits = input.ndim > 0 and broadcasts_to(positions.shape, input.shape[:-1])
    require(fits, "expected a position per head")
    x, size = elementwise.as_float(input), static(input.shape[-1])
    frequencies = float(base) ** (-np.arange(0, size, 2) / max(size, 1))
    angles = positions[..., None] * literal(frequencies.astype(widened(x.dtype)))
    return concatenate(_rotate(x, elementwise.cos(angles), elementwise.sin(angles)), -1)
