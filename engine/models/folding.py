"""A base model's weights with an adapter's changes made, as they are read."""

import numpy as np

from engine.formats.peft import SavedAdapter
from engine.formats.weights import Weights, reoriented
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.config import DecoderConfig
from engine.models.loading import skeleton
from engine.nn import lora
from engine.nn.adapting import is_saved
from engine.nn.lora import LoraSettings
from engine.ops.elementwise import sqrt
from engine.ops.products import add_matmul
from engine.runtime.offload import Offload


def _folded(weight: Tensor, b: Tensor, a: Tensor, magnitudes: Tensor | None = None) -> list[Tensor]:
    total = add_matmul(weight.to(dtypes.float32), b, a)
    if magnitudes is None:
        return [total]
    return [total * (magnitudes / sqrt((total * total).sum(-1, keepdim=True) + lora.LEAST_SQUARE))]


class _Folded(Weights):
    """Its linear layers, and those of `base` and `tensors`, are (outputs, inputs)."""

    def __init__(self, base: Weights, tensors: Weights, settings: LoraSettings, offload: Offload):
        self.forms, self.base, self.tensors = base.forms, base, tensors
        self.settings, self.offload = settings, offload

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        layer, held = name.removesuffix(".weight"), self.tensors.forms

        def factor(suffix: str) -> HostArray:
            return self.tensors.read(layer + suffix).astype(np.float32)

        if layer + lora.A_SUFFIX in held:
            b, a = factor(lora.B_SUFFIX), factor(lora.A_SUFFIX)
        elif layer + lora.EMBEDDING_A in held:
            b, a = factor(lora.EMBEDDING_A).T, factor(lora.EMBEDDING_B).T
        else:
            return (self.tensors if is_saved(name, self.settings) else self.base).rows(
                name, start, stop
            )
        operands = [
            self.base.rows(name, start, stop),
            self.settings.scale_of(layer) * b[start:stop],
            a,
        ]
        operands += [factor(lora.MAGNITUDE)[start:stop, None]] if self.settings.dora else []
        return self.offload(_folded, *operands)[0]


def folded(
    base: Weights, adapter: SavedAdapter, config: DecoderConfig, offload: Offload
) -> Weights:
    slots = skeleton(config).slots()
    base, tensors = reoriented(base, slots), reoriented(adapter.tensors, slots)
    return reoriented(_Folded(base, tensors, adapter.settings, offload), slots)
