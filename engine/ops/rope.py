"""Rotary position embedding, in the half-split form of Hugging Face checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.dtypes import widened
from engine.graph.shapes import Spec, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops import elementwise
from engine.ops.views import concatenate, halves


@dataclass(frozen=True)
class Rope(Op):
    """Turns every head of x (tokens, heads * size) by the angles in cos, sin (tokens, size / 2)."""

    inverse: bool = False

    def infer(self, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Spec]:
        require(x.ndim == cos.ndim == 2 and x.shape[0] == cos.shape[0], "expected a row per token")
        require(static(x.shape[1]) % (2 * static(cos.shape[1])) == 0, "expected whole heads")
        require(cos.spec == sin.spec and cos.dtype == widened(x.dtype), "wrong type of angles")
        return [x.spec]

    def gradient(self, node: Node, grad: Tensor) -> Gradients:
        _, cos, sin = node.inputs
        return [Rope(not self.inverse)(grad, cos, sin)[0], None, None]

    def expand(self, x: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        tokens, half = cos.shape[0], static(cos.shape[1])
        a, b = halves(x.reshape(tokens, static(x.shape[1]) // (2 * half), 2 * half))
        cos, sin = cos.reshape(tokens, 1, half), sin.reshape(tokens, 1, half)
        sin = -sin if self.inverse else sin
        turned = [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)]
        return [concatenate(turned).reshape(*x.shape)]


def rotation(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine of each position times each frequency."""
    angles = positions.reshape(positions.shape[0], 1) * frequencies
    return elementwise.cos(angles), elementwise.sin(angles)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return Rope()(x, cos, sin)[0]
