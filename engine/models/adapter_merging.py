"""Merging an adapter into its base model's weights, lazily as they are read."""

import numpy as np

from engine.formats.peft import SavedAdapter
from engine.formats.weights import Weights, reoriented
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig
from engine.models.loading import meta_model
from engine.nn import lora
from engine.nn.adapters import is_saved
from engine.nn.lora import LoraConfig
from engine.ops.elementwise import sqrt
from engine.ops.matmul import add_matmul
from engine.runtime.device_runner import DeviceRunner


def _merge_rows(w: Tensor, b: Tensor, a: Tensor, magnitudes: Tensor | None = None) -> list[Tensor]:
    total = add_matmul(w.to(dtypes.float32), b, a)
    if magnitudes is None:
        return [total]
    return [total * (magnitudes / sqrt((total * total).sum(-1, keepdim=True) + lora.NORM_EPS))]


class _MergedWeights(Weights):
    """Merged weights. Here, in `base` and in `tensors`, matrices are (outputs, inputs)."""

    def __init__(self, base: Weights, tensors: Weights, config: LoraConfig, run: DeviceRunner):
        self.infos, self.base, self.tensors = base.infos, base, tensors
        self.config, self.run = config, run

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        layer, stored = name.removesuffix(".weight"), self.tensors.infos

        def factor(suffix: str) -> HostArray:
            return self.tensors.read(layer + suffix).astype(np.float32)

        if layer + lora.A_SUFFIX in stored:
            b, a = factor(lora.B_SUFFIX), factor(lora.A_SUFFIX)
        elif layer + lora.EMBEDDING_A in stored:
            b, a = factor(lora.EMBEDDING_A).T, factor(lora.EMBEDDING_B).T
        else:
            source = self.tensors if is_saved(name, self.config) else self.base
            return source.rows(name, start, stop)
        scale = self.config.scale_of(layer)
        operands = [self.base.rows(name, start, stop), scale * b[start:stop], a]
        operands += [factor(lora.MAGNITUDE)[start:stop, None]] if self.config.dora else []
        return self.run(_merge_rows, *operands)[0]


def merge_adapter(
    base: Weights, adapter: SavedAdapter, config: ModelConfig, run: DeviceRunner
) -> Weights:
    params = meta_model(config).slots()
    base, tensors = reoriented(base, params), reoriented(adapter.tensors, params)
    return reoriented(_MergedWeights(base, tensors, adapter.settings, run), params)
