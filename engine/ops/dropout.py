"""Dropout whose mask is a pure function of its inputs, so that it is never stored."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.graph import dtypes
from engine.graph.shapes import Spec, require
from engine.graph.tensor import Gradients, Node, Op, Tensor
from engine.ops.constants import arange
from engine.ops.elementwise import NOISE_RANGE, apply, where


@dataclass(frozen=True)
class Dropout(Op):
    """An element's fate depends on its row's key, its column and the `site` of this dropout."""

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


def dropout(x: Tensor, keys: Tensor, probability: float, site: int) -> Tensor:
    return Dropout(probability, site)(x, keys)[0]
