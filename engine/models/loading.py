"""Checking a checkpoint's weights against its config, and loading them onto a device."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from engine.backends.protocol import Backend
from engine.data.labels import Labels, Problem
from engine.errors import InputError, placed
from engine.formats import bitsandbytes, experts, fp8
from engine.formats.experts import Stack
from engine.formats.huggingface import ModelFiles, in_other_tower
from engine.formats.peft import SavedAdapter
from engine.formats.sentence_transformers import dense_weights
from engine.formats.weights import (
    Counterpart,
    Translated,
    Weights,
    check_shapes,
    joined,
    reoriented,
)
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.models.config import HEAD, LANGUAGE_MODEL, AttentionConfig, ModelConfig
from engine.models.families import declared_dtype, hf_config_of
from engine.models.language_model import LanguageModel
from engine.models.weight_formats.choosing import choose_formats
from engine.models.weight_formats.mxfp4 import Mxfp4
from engine.models.weight_formats.nf4 import Nf4
from engine.nn.adapters import attach, linear_layers
from engine.nn.embedding import OnDiskEmbedding, table_layers
from engine.nn.grouped_linear import grouped_linears
from engine.nn.layer import ParamSlice
from engine.nn.linear import linears
from engine.nn.storage import fill, fill_slot
from engine.runtime.device_runner import DeviceRunner

# The other prefixes that a checkpoint may have in place of a decoder's. Any model may have none.
OTHER_PREFIXES = {
    "model.": (f"{LANGUAGE_MODEL}.",),
    f"{LANGUAGE_MODEL}.": ("language_model.model.",),
}
OTHER_NAMES = {
    ".self_attn.g_proj.": ".self_attn.gate_proj.",  # in LFM3's files
    ".LayerNorm.weight": ".LayerNorm.gamma",  # this and the next in BERT's
    ".LayerNorm.bias": ".LayerNorm.beta",
    ".mlp.": ".block_sparse_moe.",  # in Mixtral's
    ".router.weight": ".router.layer.weight",  # in Granite's
    **{f".experts.{x}.bias": f".experts.{x}_bias" for x in (experts.GATE_UP, "down_proj")},
}


def meta_model(config: ModelConfig) -> LanguageModel:
    """Build a model without data, for the names and shapes of its weights."""
    return LanguageModel(config, dtypes.float32)


@lru_cache(8)
def stored_shapes(config: ModelConfig) -> Mapping[str, tuple[int, ...]]:
    """Return the shapes of a model's weights in a checkpoint, by name and in the model's order."""
    return {name: param.stored_shape for name, param in meta_model(config).slots().items()}


@lru_cache(8)
def expert_stacks(config: ModelConfig) -> Mapping[str, Stack]:
    """Return the stacked weights of a model's experts, by name."""
    layers = grouped_linears(meta_model(config)).items() if config.moe else ()
    stacks = (Stack(f"{k}.weight", x.num_experts, x.out_features, x.in_features) for k, x in layers)
    return {stack.name: stack for stack in stacks}


def in_nf4(config: ModelConfig) -> ModelConfig:
    return replace(config, nf4_group=config.nf4_group or bitsandbytes.GROUP)


def weights_in_nf4(model: LanguageModel) -> set[str]:
    """Return the names of the weights that a model stores in NF4."""
    parts = ((path, layer, part) for path, layer in linears(model) for part in layer.parts)
    return {
        f"{x}{part}.weight" for x, layer, part in parts if isinstance(layer.format_of(part), Nf4)
    }


def with_stored_modules(name: str, stored: Weights) -> str:
    """Return a weight's name with those of `OTHER_NAMES` that a checkpoint uses."""
    for module, other in OTHER_NAMES.items():
        if module in name and any(other in x for x in stored.infos):
            name = name.replace(module, other)
    return name


def stored_name(name: str, config: ModelConfig, stored: Weights) -> str:
    """Return the name that a checkpoint laid out like `stored` gives to one of the weights."""
    own = config.base_prefix
    layer = config.hf_name("model.layers.0.").removeprefix(own)
    prefixes = (own, *OTHER_PREFIXES.get(own, ()), "")
    prefix = next((x for x in prefixes if any(y.startswith(x + layer) for y in stored.infos)), own)
    if (name := with_stored_modules(name, stored)).startswith(own):
        return prefix + name.removeprefix(own)
    return f"language_model.{name}" if name == HEAD and prefix.startswith("language") else name


def unused_names(config: ModelConfig, stored: Weights) -> set[str]:
    """Return a checkpoint's tensors that are never loaded, and that a saved model keeps.

    They are its other towers, and the K and V weights of layers that share another's.
    """
    modules = tuple(
        stored_name(config.hf_name(f"model.layers.{number}.self_attn.{name}."), config, stored)
        for number, (mixer, _) in enumerate(config.layers)
        if isinstance(mixer, AttentionConfig) and mixer.shares_kv
        for name in ("k_proj", "v_proj", "k_norm")
    )
    return {name for name in stored.infos if in_other_tower(name) or name.startswith(modules)}


def spare_names(config: ModelConfig) -> set[str]:
    """Return the weights that an embedding model's checkpoint may have for another head."""
    if not config.sentence:
        return set()
    classifier = replace(config, sentence=None, labels=Labels.numbered(Problem.VALUE, 1))
    return {HEAD, *stored_shapes(classifier)} - {config.score, *stored_shapes(config)}


def stored_weights(config: ModelConfig, files: ModelFiles) -> Weights:
    """Return a checkpoint's tensors under their own names, with any in FP8 dequantized."""
    stored = files.weights(config.is_saved_quantized)
    if not config.saved_in_fp8:
        return stored
    quant = hf_config_of(files).section("quantization_config")
    key = "weight_block_size"
    block = quant.get(key) and [x.get_int(key) for x in quant.get_list(key, 2)]
    return fp8.Dequantized(stored, block, declared_dtype(files), files.folder)


def expert_layout(config: ModelConfig, stored: Weights) -> experts.Layout:
    """Return the layout in which a checkpoint like `stored` has the experts of `config`."""
    if config.saved_in_mxfp4:
        return experts.InMxfp4()
    if not config.moe or config.moe.transposed:
        return experts.Fused(transposed=True)
    first = next(iter(expert_stacks(config).values()))
    return experts.find_layout(stored, first._replace(name=stored_name(first.name, config, stored)))


def stored_config(config: ModelConfig, files: ModelFiles) -> ModelConfig:
    """Correct a config from the stored weights, and check that they fit it.

    As in transformers, an LM head that differs from the embeddings is not tied, whatever the flag
    says. A linear layer is in NF4 only if it is stored that way.
    """
    weights = _renamed_weights(config, files)
    has_both = {HEAD, config.embeddings} <= weights.infos.keys()
    if config.tie_embeddings and has_both and config.has_lm_head:
        head, embeddings = weights.chunks(HEAD), weights.chunks(config.embeddings)
        is_same = all(np.array_equal(a, b) for a, b in zip_longest(head, embeddings, fillvalue=()))
        config = replace(config, tie_embeddings=is_same)
    if config.saved_in_nf4:
        layers = linear_layers(meta_model(config))
        unquantized = (x for x in layers if f"{x}.weight.absmax" not in weights.infos)
        config = replace(config, nf4_skipped=tuple(unquantized))
    checked_weights(config, files)
    return config


def require_enough_bytes(config: ModelConfig, files: ModelFiles) -> None:
    """Raise an InputError if the weight files, not yet downloaded, are too small for `config`."""
    sizes = [files.size(shard) for shard in files.shards()]
    count = sum(map(math.prod, stored_shapes(config).values()))
    size = sum(filter(None, sizes))
    itemsize = 1 if config.saved_in_fp8 else 0.5 if config.is_saved_quantized else 2
    if None not in sizes and size < count * itemsize:
        message = f"its config.json describes {count:,} weights, and its files have {size:,} bytes"
        raise InputError(message, files.name)


def _with_stacked_experts(config: ModelConfig, stored: Weights, folder: Path) -> Weights:
    if not config.moe:
        return stored
    if any(
        ".experts." in name and name.endswith(bitsandbytes.QUANT_STATE) for name in stored.infos
    ):
        advice = "use the original model, with model.quantize: nf4"
        raise InputError(f"its experts were quantized one by one; {advice}", folder)
    stacks = [
        x._replace(name=stored_name(name, config, stored))
        for name, x in expert_stacks(config).items()
    ]
    return experts.Stacked(stored, expert_layout(config, stored), stacks, folder)


def _renamed_weights(config: ModelConfig, files: ModelFiles) -> Translated:
    """Return the checkpoint's tensors under the model's names, without the unused ones."""
    stored = _with_stacked_experts(config, stored_weights(config, files), files.folder)
    known = (*stored_shapes(config), *spare_names(config), HEAD)
    names = {stored_name(name, config, stored): name for name in known}

    def renamed(name: str) -> str:
        weight, dot, part = name.partition(".weight.")  # a part of a quantized weight
        return names.get(f"{weight}.weight", name) + f".{part}" if dot else names.get(name, name)

    heads = config.encoder.unused if config.encoder else ()
    unused = {x for x in stored.infos if x.removeprefix(config.base_prefix).startswith(heads)}
    unused |= unused_names(config, stored)
    used = Translated({renamed(x): Counterpart(stored, x) for x in stored.infos if x not in unused})
    return joined(used, dense_weights(files, config.sentence))


def checked_weights(config: ModelConfig, files: ModelFiles) -> Weights:
    """Return the checkpoint's tensors under the model's names, which they must match exactly."""
    tensors = dict(_renamed_weights(config, files).counterparts)
    if config.tie_embeddings and HEAD in tensors:  # stored under either name, or both
        tensors.setdefault(config.embeddings, tensors.pop(HEAD))
    weights = Translated(tensors)
    spare = spare_names(config) | {
        x + y for x in expert_stacks(config) for y in experts.MXFP4_PARTS
    }
    found = {name: shape for name, shape in weights.shapes.items() if name not in spare}
    if config.saved_in_nf4:
        with placed(files.folder):
            saved = bitsandbytes.saved_matrices(weights)
        matching = {name for name, matrix in saved.items() if matrix.group == config.nf4_group}
        expected = weights_in_nf4(meta_model(config))
        if wrong := (saved.keys() - matching) | (matching ^ expected):
            message = f"{min(wrong)} has an unexpected format: a quantized weight must be "
            message += "in NF4 as config.json describes it, and belong to a block's linear layer"
            raise InputError(message, files.folder)
        parts = {part for matrix in saved.values() for part in matrix.parts}
        found = {name: shape for name, shape in found.items() if name not in parts}
        found |= {x: y.shape[:: -1 if config.transposed else 1] for x, y in saved.items()}
    check_shapes(found, stored_shapes(config), files.folder)
    return weights


def load_weights(
    model: LanguageModel, weights: Weights, backend: Backend, shared: Collection[str] = ()
) -> None:
    """Load the frozen weights a chunk at a time, straight into their final place and format.

    Those that are `shared` with another model are left for that one to load.
    """
    frozen = {name: x for name, x in model.slots().items() if not x.weight.requires_grad}
    oriented, loader = reoriented(weights, frozen), DeviceRunner(backend)
    for path, layer in linears(model):
        for part in layer.parts if not layer.weight.requires_grad else ():
            name, stored = f"{path}{part}.weight", layer.format_of(part)
            if name in shared:
                pass
            elif model.config.saved_in_nf4 and isinstance(stored, Nf4):
                stored.load_saved(part, bitsandbytes.SavedMatrix(weights, name), backend)
            elif isinstance(stored, Mxfp4) and name + experts.MXFP4_PARTS.codes in weights.infos:
                stored.load_saved(weights, name, backend)
            else:
                stored.load(part, oriented.chunks(name), loader)
            if part in layer.row_norms:
                rows = (x.astype(np.float32) for x in stored.values(part, oriented.chunks(name)))
                fill(layer.row_norms[part], (np.linalg.norm(x, axis=1) for x in rows), backend)
            del frozen[name]
    for path, table in table_layers(model).items():
        if isinstance(table, OnDiskEmbedding) and (name := f"{path}.weight") in frozen:
            table.read_rows = partial(weights.rows, name)
            del frozen[name]
    for name, param in frozen.items():
        if name not in shared:
            fill_slot(param, oriented.chunks(name), backend)
    for _, module in model.modules():
        for tensor, values in module.constants().items():
            fill(tensor, [values], backend)


class ModelLayout(NamedTuple):
    """A model for inference that has no data yet, and the parameters of its adapter."""

    model: LanguageModel
    adapter_params: Mapping[str, ParamSlice]


def build_model(
    config: ModelConfig,
    adapter: SavedAdapter | None,
    backend: Backend,
    dtype: DType,
    stored: Mapping[str, DType],
    int8: bool = False,
) -> ModelLayout:
    """Lay a model out for a device. `stored` and `int8` are as in `choose_formats`."""
    model = LanguageModel(config, dtype)
    params = attach(model, replace(adapter.settings, token_rows={})) if adapter else {}
    choose_formats(model, backend, stored, int8)
    return ModelLayout(model, params)


def fill_model(
    layout: ModelLayout,
    weights: Weights,
    adapter: SavedAdapter | None,
    backend: Backend,
    shared: Collection[str] = (),
) -> None:
    """Load a model's weights. `weights` must hold any embeddings that the adapter trained."""
    if adapter:
        values = reoriented(joined(weights, adapter.tensors), layout.adapter_params)
        for name, param in layout.adapter_params.items():
            fill_slot(param, values.chunks(name), backend)
    load_weights(layout.model, weights, backend, shared)


def load_model(
    config: ModelConfig,
    weights: Weights,
    adapter: SavedAdapter | None,
    backend: Backend,
    dtype: DType,
    stored: Mapping[str, DType] = MappingProxyType({}),
) -> LanguageModel:
    """Build a model on a device, and fill it."""
    layout = build_model(config, adapter, backend, dtype, stored)
    fill_model(layout, weights, adapter, backend)
    return layout.model
