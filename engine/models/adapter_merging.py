"""Merging an adapter into its base model's weights, lazily as they are read."""

from collections.abc import Mapping
from functools import lru_cache, partial

import numpy as np

from engine.formats.experts import Stack
from engine.formats.peft import SavedAdapter
from engine.formats.weights import Weights, chunk_bounds, reoriented
from engine.graph import dtypes
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.models.config import ModelConfig
from engine.models.loading import expert_stacks, meta_model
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

    def __init__(
        self,
        base: Weights,
        tensors: Weights,
        config: LoraConfig,
        stacks: Mapping[str, Stack],
        run: DeviceRunner,
    ):
        self.infos, self.base, self.tensors = base.infos, base, tensors
        self.config, self.stacks, self.run = config, stacks, run
        self._expert = lru_cache(1)(self._merge_expert)
        self._factors = lru_cache(1)(self._stacked_factors)

    def rows(self, name: str, start: int, stop: int) -> HostArray:
        layer, stored = name.removesuffix(".weight"), self.tensors.infos

        def factor(suffix: str) -> HostArray:
            return self.tensors.read(layer + suffix).astype(np.float32)

        if layer + lora.A_SUFFIX in stored:
            if name in self.stacks:
                return self.stacks[name].take(start, stop, partial(self._expert, name))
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

    def _merge_expert(self, name: str, expert: int) -> HostArray:
        (b, a), height = self._factors(name), self.stacks[name].rows
        merged = np.empty((height, a.shape[-1]), np.float32)
        for start, stop in chunk_bounds(merged.shape):
            rows = self.base.rows(name, expert * height + start, expert * height + stop)
            (merged[start:stop],) = self.run(_merge_rows, rows, b[expert, start:stop], a[expert])
        return merged

    def _stacked_factors(self, name: str) -> tuple[HostArray, HostArray]:
        """Return the scaled B and the A of some experts, with an axis for the expert."""
        layer, (_, experts, rows, columns) = name.removesuffix(".weight"), self.stacks[name]
        b, a = (
            self.tensors.read(layer + x).astype(np.float32) for x in (lora.B_SUFFIX, lora.A_SUFFIX)
        )
        scaled = self.config.scale_of(layer) * lora.stacked_b(b, experts)
        return scaled.reshape(experts, rows, -1), a.reshape(experts, -1, columns)


def merge_adapter(
    base: Weights, adapter: SavedAdapter, config: ModelConfig, run: DeviceRunner
) -> Weights:
    params = meta_model(config).slots()
    base, tensors = reoriented(base, params), reoriented(adapter.tensors, params)
    merged = _MergedWeights(base, tensors, adapter.settings, expert_stacks(config), run)
    return reoriented(merged, params)
