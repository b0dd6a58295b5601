"""Rotary position embedding, in the half-split form of Hugging Face checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph.dtypes import widened
from engine.graph.shapes import Spec, require, static
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.views import concatenate, split


@dataclass(frozen=True)
class Rope(Op):
    """Turns the first 2 n values of each head of x (tokens, heads * size) by angles (tokens, n)."""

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
        a, b, *unturned = split(heads, [n for n in (half, half, self.size - 2 * half) if n])
        cos, sin = cos.reshape(tokens, 1, half), sin.reshape(tokens, 1, half)
        sin = -sin if self.inverse else sin
        turned = [(a * cos - b * sin).to(x.dtype), (b * cos + a * sin).to(x.dtype)]
        return [concatenate([*turned, *unturned]).reshape(*x.shape)]


def turns_whole_heads(node: Node) -> bool:
    """The tuned kernels leave any other to its expansion."""
    return isinstance(node.op, Rope) and node.op.size == 2 * node.inputs[1].shape[1]


def rope(x: Tensor, cos: Tensor, sin: Tensor, head_size: int | None = None) -> Tensor:
    return Rope(head_size or 2 * static(cos.shape[1]))(x, cos, sin)[0]
