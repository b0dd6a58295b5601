"""Attaching adapters to a model: which weights are trained, and their initial values."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from engine.errors import InputError, suggestion
from engine.graph.dtypes import HostArray
from engine.graph.tensor import Tensor
from engine.nn import lora
from engine.nn.embedding import Embedding, LMHead, table_layers
from engine.nn.grouped_linear import GroupedLinear, grouped_linears
from engine.nn.layer import Layer, ParamSlice
from engine.nn.linear import Delta, FusedLinear, fused_linears, in_head, linears
from engine.nn.lora import LoraConfig
from engine.ops.matmul import linear
from engine.ops.views import zeros
from engine.patterns import first_full_match
from engine.seeds import Purpose, make_rng

NO_DORA = "leave them out of target_modules, or use plain LoRA"


def linear_layers(model: Layer) -> list[str]:
    return [path + part for path, layer in linears(model) for part in layer.parts]


def all_linear(model: Layer) -> tuple[str, ...]:
    """Return the targets that all-linear stands for: every linear layer, but for routers."""
    return last_names([part for _, x in linears(model) if not x.is_gate for part in x.parts])


def last_names(paths: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path.rpartition(".")[2] for path in paths))


def targeted(model: Layer, targets: Sequence[str]) -> set[str]:
    """Return the paths of the layers that `targets` name."""
    paths = dict.fromkeys([*linear_layers(model), *table_layers(model)])
    selected: set[str] = set()
    for target in targets:
        matches = [target] if target in paths else [x for x in paths if x.endswith(f".{target}")]
        if not matches:
            hint = suggestion(target.rpartition(".")[2], last_names(paths))
            raise InputError(f"'{target}' is not a layer that LoRA can adapt here; {hint}")
        selected.update(matches)
    return selected


def expand_pattern(model: Layer, target: str) -> tuple[str, ...]:
    """Return the targets that a name or, as in PEFT, a regular expression of paths stands for."""
    if re.fullmatch(r"[\w.-]+", target):
        return (target,)
    paths = [*linear_layers(model), *table_layers(model)]
    if not (matches := [x for x in paths if first_full_match((target,), x) is not None]):
        raise InputError(f"'{target}' matches the whole path of no layer, such as {paths[0]}")
    return shortest_names(model, matches)


def shortest_names(model: Layer, paths: Collection[str]) -> tuple[str, ...]:
    """Return targets that select exactly `paths`, using a leaf name wherever that is enough."""
    short = [name for name in last_names(paths) if targeted(model, [name]) <= set(paths)]
    return (*short, *(path for path in paths if path.rpartition(".")[2] not in short))


def lies_within(weight: str, module: str) -> bool:
    """Return whether a weight belongs to a module, which is named by its path or the end of it."""
    return f".{module}." in f".{weight}"


def weight_names(model: Layer) -> list[str]:
    """Return the names of a model's weights, including the LM head's even if it is tied."""
    table_weights = (f"{path}.weight" for path in table_layers(model))
    return list(dict.fromkeys([*model.slots(), *table_weights]))


def saved_weights(model: Layer, config: LoraConfig) -> list[str]:
    """Return the names of the weights that are trained in full, as a score head always is."""
    any_saved = config.saved or config.biases or hasattr(model, "score")
    names, buffers = (weight_names(model), model.buffers()) if any_saved else ([], set())
    return [name for name in names if is_saved(name, config) and name not in buffers]


def saved_modules(model: Layer, config: LoraConfig) -> tuple[str, ...]:
    """Return the path of every module that modules_to_save names."""
    names = (name.split(".") for name in weight_names(model))
    paths = {".".join(parts[:depth]) for parts in names for depth in range(1, len(parts))}
    endings = tuple(f".{module}" for module in config.saved)
    return tuple(sorted(path for path in paths if f".{path}".endswith(endings)))


def is_saved(weight: str, config: LoraConfig) -> bool:
    in_saved_module = any(lies_within(weight, module) for module in config.saved)
    return in_saved_module or in_head(weight) or weight in config.biases


def adapted_layers(model: Layer, config: LoraConfig) -> set[str]:
    """Return the paths of the layers that get an adapter: targets not trained in full."""
    saved = {name.removesuffix(".weight") for name in saved_weights(model, config)}
    return targeted(model, config.targets) - saved


def attach(model: Layer, config: LoraConfig) -> dict[str, ParamSlice]:
    """Add adapters to a model, and return the trainable parameters by their names in PEFT."""
    selected, params, site = adapted_layers(model, config), dict[str, ParamSlice](), 0
    linear_adapter = lora.DoRALinear if config.dora else lora.LoRALinear
    for path, layer in fused_linears(model):
        adapted = [part for part in layer.parts if path + part in selected]
        if adapted and config.dora and layer.is_router:
            raise InputError(f"DoRA cannot adapt routers, such as {path}{adapted[0]}; {NO_DORA}")
        for parts in _fusable_groups(adapted, path, config):
            adapter = linear_adapter(layer, path, parts, config, site)
            layer.adapters += (adapter,)
            params.update(adapter.slots())
            site += len(parts)
    for path, experts in grouped_linears(model).items():
        if path in selected:
            if config.dora:
                raise InputError(f"DoRA cannot adapt experts, such as {path}; {NO_DORA}")
            experts.adapter = experts_lora = lora.LoRAExperts(experts, path, config, site)
            params.update(experts_lora.slots())
            site += 1
    for path, table in table_layers(model).items():
        if path in selected and config.dora:
            raise InputError(f"DoRA is only supported on the blocks' linear layers, not on {path}")
        if path in selected and isinstance(table, Embedding):
            table.adapter = embedding_lora = lora.LoRAEmbedding(table, path, config, site)
            params.update(embedding_lora.slots())
        elif path in selected and isinstance(table, LMHead):
            table.adapter = head_lora = lora.LoRAHead(table, path, config, site)
            params.update(head_lora.slots())
        if ids := config.token_rows.get(path):
            params[path + lora.TOKEN_ROWS] = ParamSlice.whole(table.table.train_tokens(ids))
    return params | dict(_train_in_full(model, saved_weights(model, config)))


def pad_weights_for_lora(model: Layer) -> None:
    """Pad the weights for a device that fuses LoRA into the base matmul; see `ops.fused_lora`."""
    for _, layer in fused_linears(model):
        adapters = (x for x in layer.adapters if isinstance(x, lora.LoRALinear))
        layer.pad_for_lora(sum(x.rank * len(x.b) for x in adapters))


def _fusable_groups(parts: Sequence[str], path: str, config: LoraConfig) -> list[list[str]]:
    groups = defaultdict(list)
    for part in parts:
        # With dropout each part reads an input of its own.
        key = config.rank_of(path + part), config.scale_of(path + part)
        groups[part if config.dropout else key].append(part)
    return list(groups.values())


def _train_in_full(model: Layer, names: Collection[str]) -> Iterator[tuple[str, ParamSlice]]:
    for path, module in model.modules():
        for name, param in module.own_slots().items():
            if path + name not in names:
                continue
            if isinstance(module, GroupedLinear):
                advice = "adapt them, or train every weight with lora: false"
                raise InputError(f"experts cannot be among modules_to_save; {advice}")
            if isinstance(module, FusedLinear) and param.weight is module.weight:
                # Its frozen weight may be quantized, or shared with other parts.
                param = param._replace(weight=Tensor(param.shape, param.weight.dtype), start=0)
                part = name.removesuffix(".weight")
                module.adapters += (partial(_trainable_copy, part, param.weight),)
            param.weight.requires_grad = True
            yield path + name, param


def _trainable_copy(part: str, weight: Tensor, x: Tensor, _: Tensor | None) -> dict[str, Delta]:
    """Act as an adapter that replaces a part's output with that of a trainable copy of it."""
    return {part: Delta(zeros((x.shape[0], weight.shape[0]), x.dtype), lambda _: linear(x, weight))}


def train_all(model: Layer) -> dict[str, ParamSlice]:
    buffers = model.buffers()
    params = {name: param for name, param in model.slots().items() if name not in buffers}
    for param in params.values():
        param.weight.requires_grad = True
    return params


def initial_factors(
    model: Layer, params: Mapping[str, ParamSlice], seed: int
) -> dict[str, HostArray]:
    """Initialize adapters as PEFT does: one factor is zero, so the loaded model is unchanged."""
    rng, values = make_rng(seed, Purpose.WEIGHTS), dict[str, HostArray]()
    for name, (_, _, shape, _) in params.items():
        if name.endswith(lora.A_SUFFIX):
            values[name] = (rng.uniform(-1, 1, shape) / math.sqrt(shape[1])).astype(np.float32)
        elif name.endswith(lora.EMBEDDING_B):
            values[name] = rng.standard_normal(shape, np.float32)
        elif name.endswith((lora.B_SUFFIX, lora.EMBEDDING_A)):
            values[name] = np.zeros(shape, np.float32)
    for path, layer in fused_linears(model):
        values |= {path + x + lora.MAGNITUDE: y.numpy() for x, y in layer.row_norms.items()}
    return values
