"""Which weights of a model an adapter's settings train, and the values that they start from."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from engine.errors import InputError, suggestion
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn import lora
from engine.nn.component import Component, Slot
from engine.nn.layers import SCORE, Change, Projections, projections
from engine.nn.lora import LoraSettings
from engine.nn.tables import Embedding, Head, tables
from engine.ops.products import linear
from engine.ops.views import zeros
from engine.seeds import Purpose, stream


def linear_layers(model: Component) -> list[str]:
    """The paths of those in the blocks, which is what all-linear stands for."""
    return [path + part for path, layer in projections(model) for part in layer.outputs]


def last_names(paths: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path.rpartition(".")[2] for path in paths))


def targeted(model: Component, targets: Sequence[str]) -> set[str]:
    """The paths of the layers that `targets` name."""
    paths = dict.fromkeys([*linear_layers(model), *tables(model)])
    chosen: set[str] = set()
    for target in targets:
        matches = [target] if target in paths else [x for x in paths if x.endswith(f".{target}")]
        if not matches:
            hint = suggestion(target.rpartition(".")[2], last_names(paths))
            raise InputError(f"'{target}' is not a layer that LoRA can adapt here; {hint}")
        chosen.update(matches)
    return chosen


def shortest_names(model: Component, paths: Collection[str]) -> tuple[str, ...]:
    """Targets for exactly these layers: a last name alone wherever all that bear it are meant."""
    whole = [name for name in last_names(paths) if targeted(model, [name]) <= set(paths)]
    return (*whole, *(path for path in paths if path.rpartition(".")[2] not in whole))


def lies_within(weight: str, module: str) -> bool:
    """A module is named by its path or the end of it."""
    return f".{module}." in f".{weight}"


def weight_names(model: Component) -> list[str]:
    """With the head's, even if it is tied."""
    return list(dict.fromkeys([*model.slots(), *(f"{path}.weight" for path in tables(model))]))


def saved_weights(model: Component, settings: LoraSettings) -> list[str]:
    """Those that are trained whole, as a classifier's head always is."""
    names = (
        weight_names(model) if settings.saved or settings.biases or hasattr(model, "score") else []
    )
    return [name for name in names if is_saved(name, settings)]


def is_saved(weight: str, settings: LoraSettings) -> bool:
    return weight in (SCORE, *settings.biases) or any(
        lies_within(weight, module) for module in settings.saved
    )


def adapted_layers(model: Component, settings: LoraSettings) -> set[str]:
    """One that is trained whole gets no adapter."""
    saved = {name.removesuffix(".weight") for name in saved_weights(model, settings)}
    return targeted(model, settings.targets) - saved


def attach(model: Component, settings: LoraSettings) -> dict[str, Slot]:
    """Give the model its adapters. Returns all that is to be trained, by the names PEFT has."""
    chosen, slots, site = adapted_layers(model, settings), dict[str, Slot](), 0
    for path, layer in projections(model):
        for parts in _joinable([x for x in layer.outputs if path + x in chosen], path, settings):
            adapter = (lora.Dora if settings.dora else lora.LowRank)(
                layer, path, parts, settings, site
            )
            layer.adapters += (adapter,)
            slots.update(adapter.slots())
            site += len(parts)
    for path, table in tables(model).items():
        if path in chosen and settings.dora:
            raise InputError(f"DoRA is only supported on the blocks' linear layers, not on {path}")
        if path in chosen and isinstance(table, Embedding):
            table.adapter = looked_up = lora.EmbeddingLowRank(table, path, settings, site)
            slots.update(looked_up.slots())
        elif path in chosen and isinstance(table, Head):
            table.adapter = widening = lora.HeadLowRank(table, path, settings, site)
            slots.update(widening.slots())
        if ids := settings.token_rows.get(path):
            slots[path + lora.TOKEN_ROWS] = Slot.whole(table.table.train_rows(ids))
    return slots | dict(_train_whole(model, saved_weights(model, settings)))


def frame_weights(model: Component) -> None:
    """For a device that joins adapters' products to their weights'; see `ops.borders`."""
    for _, layer in projections(model):
        layer.frame(sum(x.rank * len(x.b) for x in layer.adapters if isinstance(x, lora.LowRank)))


def _joinable(parts: Sequence[str], path: str, settings: LoraSettings) -> list[list[str]]:
    groups = defaultdict(list)
    for part in parts:
        # With dropout each part reads an input of its own.
        alike = settings.rank_of(path + part), settings.scale_of(path + part)
        groups[part if settings.dropout else alike].append(part)
    return list(groups.values())


def _train_whole(model: Component, names: Collection[str]) -> Iterator[tuple[str, Slot]]:
    for path, module in model.modules():
        for name, slot in module.own_slots().items():
            if path + name not in names:
                continue
            if isinstance(module, Projections) and slot.weight is module.weight:
                # Its frozen weight may be quantized, or shared with other parts.
                slot = slot._replace(weight=Tensor(slot.shape, slot.weight.dtype), start=0)
                module.adapters += (_Replacement(name.removesuffix(".weight"), slot.weight),)
            slot.weight.requires_grad = True
            yield path + name, slot


class _Replacement:
    def __init__(self, part: str, weight: Tensor):
        self.part, self.weight = part, weight

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> dict[str, Change]:
        nothing = zeros((x.shape[0], self.weight.shape[0]), x.dtype)
        return {self.part: Change(nothing, lambda _: linear(x, self.weight))}


def train_all(model: Component) -> dict[str, Slot]:
    slots = model.slots()
    for slot in slots.values():
        slot.weight.requires_grad = True
    return slots


def first_factors(model: Component, slots: Mapping[str, Slot], seed: int) -> dict[str, HostArray]:
    """As PEFT starts them, with one factor zero so that the model, once loaded, is unchanged."""
    random, values = stream(seed, Purpose.WEIGHTS), dict[str, HostArray]()
    for name, (_, _, shape, _) in slots.items():
        if name.endswith(lora.A_SUFFIX):
            values[name] = (random.uniform(-1, 1, shape) / math.sqrt(shape[1])).astype(np.float32)
        elif name.endswith(lora.EMBEDDING_B):
            values[name] = random.standard_normal(shape, np.float32)
        elif name.endswith((lora.B_SUFFIX, lora.EMBEDDING_A)):
            values[name] = np.zeros(shape, np.float32)
    for path, layer in projections(model):
        values |= {path + x + lora.MAGNITUDE: y.numpy() for x, y in layer.row_lengths.items()}
    return values
