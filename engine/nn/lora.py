"""Low-rank adapters: a layer's weight W acts as W + scale B A."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from engine.errors import InputError, suggestion
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn.layers import Projections, projections
from engine.nn.module import Module, Slot
from engine.ops.dropout import dropout
from engine.ops.matmul import linear
from engine.ops.views import split
from engine.seeds import Purpose, stream

A_SUFFIX, B_SUFFIX = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    targets: tuple[str, ...]  # layers, each by its path or the end of it
    rslora: bool = False
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class LowRank:
    """The adapters of some parts of joined projections. Their A matrices are joined too."""

    def __init__(self, layer: Projections, parts: Sequence[str], settings: LoraSettings, site: int):
        dtype, self.rank, self.scale = layer.weight.dtype, settings.rank, settings.scale
        self.inputs = layer.inputs
        self.dropout, self.site = settings.dropout, site
        self.a = Tensor((self.rank * len(parts), layer.inputs), dtype, requires_grad=True)
        self.b = {
            part: Tensor((layer.outputs[part], self.rank), dtype, requires_grad=True)
            for part in parts
        }

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Tensor]:
        if self.dropout and dropout_keys is not None:
            x = dropout(x, dropout_keys, self.dropout, self.site)
        lows = split(linear(x, self.a) * self.scale, [self.rank] * len(self.b))
        return {part: linear(low, b) for low, (part, b) in zip(lows, self.b.items(), strict=True)}

    def slots(self, path: str) -> Iterator[tuple[str, Slot]]:
        for index, (part, b) in enumerate(self.b.items()):
            yield path + part + A_SUFFIX, Slot(self.a, index * self.rank, (self.rank, self.inputs))
            yield path + part + B_SUFFIX, Slot.whole(b)


def linear_names(model: Module) -> tuple[str, ...]:
    """The last names of the layers that can be adapted, which is what all-linear stands for."""
    return tuple(dict.fromkeys(part for _, layer in projections(model) for part in layer.outputs))


def targeted(model: Module, targets: Sequence[str]) -> set[str]:
    """The paths of the layers that `targets` name."""
    paths = [path + part for path, layer in projections(model) for part in layer.outputs]
    chosen: set[str] = set()
    for target in targets:
        matches = [path for path in paths if f".{path}".endswith(f".{target}")]
        if not matches:
            hint = suggestion(target.rpartition(".")[2], linear_names(model))
            raise InputError(f"'{target}' is not a layer that LoRA can adapt here; {hint}")
        chosen.update(matches)
    return chosen


def shortest_names(model: Module, paths: Sequence[str]) -> tuple[str, ...]:
    """Targets for exactly these layers: a last name alone wherever all that bear it are meant."""
    whole = [name for name in linear_names(model) if targeted(model, [name]) <= set(paths)]
    return (*whole, *(path for path in paths if path.rpartition(".")[2] not in whole))


def attach(model: Module, settings: LoraSettings) -> dict[str, Slot]:
    """Give the targeted layers adapters, and return those adapters' weights by name."""
    chosen = targeted(model, settings.targets)
    slots: dict[str, Slot] = {}
    for path, layer in projections(model):
        parts = [part for part in layer.outputs if path + part in chosen]
        # With dropout each part reads an input of its own, so nothing can be joined.
        for group in [[part] for part in parts] if settings.dropout or not parts else [parts]:
            adapter = LowRank(layer, group, settings, site=len(slots) // 2)
            layer.adapters += (adapter,)
            slots.update(adapter.slots(path))
    return slots


def initial_values(slots: Mapping[str, Slot], seed: int) -> dict[str, HostArray]:
    """As PEFT starts: A uniform within 1/sqrt(inputs) and B zero, so the model is unchanged."""
    random = stream(seed, Purpose.WEIGHTS)
    values = {name: np.zeros(slot.shape, np.float32) for name, slot in slots.items()}
    for name, matrix in values.items():
        if name.endswith(A_SUFFIX):
            matrix[...] = random.uniform(-1, 1, matrix.shape) / math.sqrt(matrix.shape[1])
    return values
