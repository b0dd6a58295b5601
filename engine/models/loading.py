"""Checking a checkpoint's weights against its config, and loading them onto a device."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from types import MappingProxyType

import numpy as np

from engine.backends.protocol import Backend
from engine.errors import InputError, placed
from engine.formats import bitsandbytes
from engine.formats.huggingface import ModelFiles, is_vision
from engine.formats.peft import SavedAdapter
from engine.formats.weights import (
    Counterpart,
    Translated,
    Weights,
    check_shapes,
    reoriented,
)
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.models.config import HEAD, DecoderConfig
from engine.models.decoder import LanguageModel
from engine.models.weight_formats.choosing import choose_formats
from engine.models.weight_formats.nf4 import Nf4
from engine.nn.adapters import attach, linear_layers
from engine.nn.linear import SCORE, fused_linears
from engine.nn.storage import fill, fill_slot
from engine.runtime.device_runner import DeviceRunner

# The prefixes that legacy checkpoints have in place of the decoder's.
LEGACY_PREFIXES = {"transformer.": "", "model.language_model.": "language_model.model."}


def meta_model(config: DecoderConfig) -> LanguageModel:
    """Build a model without data, for the names and shapes of its weights."""
    return LanguageModel(config, dtypes.float32)


@lru_cache(8)
def stored_shapes(config: DecoderConfig) -> Mapping[str, tuple[int, ...]]:
    """Return the shapes of a model's weights in a checkpoint, by name and in the model's order."""
    return {name: param.stored_shape for name, param in meta_model(config).slots().items()}


def in_nf4(config: DecoderConfig) -> DecoderConfig:
    return replace(config, nf4_group=config.nf4_group or bitsandbytes.GROUP)


def weights_in_nf4(model: LanguageModel) -> set[str]:
    """Return the names of the weights that a model stores in NF4."""
    parts = ((path, layer, part) for path, layer in fused_linears(model) for part in layer.parts)
    return {
        f"{x}{part}.weight" for x, layer, part in parts if isinstance(layer.format_of(part), Nf4)
    }


def stored_name(name: str, config: DecoderConfig, stored: Weights) -> str:
    """Return the name that a checkpoint laid out like `stored` gives to one of the weights."""
    prefix = config.hf_name("model") + "."
    is_current = config.hf_name("model.norm.weight") in stored.infos
    if is_current or prefix not in LEGACY_PREFIXES or name == SCORE:
        return name
    legacy = LEGACY_PREFIXES[prefix]
    if name.startswith(prefix):
        return legacy + name.removeprefix(prefix)
    return legacy.removesuffix("model.") + name


def stored_config(config: DecoderConfig, files: ModelFiles) -> DecoderConfig:
    """Correct a config from the stored weights, and check that they fit it.

    As in transformers, an LM head that differs from the embeddings is not tied, whatever the flag
    says. A linear layer is in NF4 only if it is stored that way.
    """
    weights = _renamed_weights(config, files)
    has_both = {HEAD, config.embeddings} <= weights.infos.keys()
    if config.tie_embeddings and has_both and not config.labels:
        head, embeddings = weights.chunks(HEAD), weights.chunks(config.embeddings)
        is_same = all(np.array_equal(a, b) for a, b in zip_longest(head, embeddings, fillvalue=()))
        config = replace(config, tie_embeddings=is_same)
    if config.saved_in_nf4:
        layers = linear_layers(meta_model(config))
        unquantized = (x for x in layers if f"{x}.weight.absmax" not in weights.infos)
        config = replace(config, nf4_skipped=tuple(unquantized))
    checked_weights(config, files)
    return config


def require_enough_bytes(config: DecoderConfig, files: ModelFiles) -> None:
    """Raise an InputError if the weight files, not yet downloaded, are too small for `config`."""
    sizes = [files.size(shard) for shard in files.shards()]
    count = sum(map(math.prod, stored_shapes(config).values()))
    size = sum(filter(None, sizes))
    if None not in sizes and size < count * (0.5 if config.saved_in_nf4 else 2):
        message = f"its config.json describes {count:,} weights, and its files have {size:,} bytes"
        raise InputError(message, files.name)


def _renamed_weights(config: DecoderConfig, files: ModelFiles) -> Translated:
    """Return the checkpoint's tensors under the model's names, without any vision tower."""
    stored = files.weights(config.saved_in_nf4)
    names = {stored_name(name, config, stored): name for name in (*stored_shapes(config), HEAD)}

    def renamed(name: str) -> str:
        weight, dot, part = name.partition(".weight.")  # a part of a quantized weight
        return names.get(f"{weight}.weight", name) + f".{part}" if dot else names.get(name, name)

    text_weights = (name for name in stored.infos if not is_vision(name))
    return Translated({renamed(name): Counterpart(stored, name) for name in text_weights})


def checked_weights(config: DecoderConfig, files: ModelFiles) -> Weights:
    """Return the checkpoint's tensors under the model's names, which they must match exactly."""
    tensors = dict(_renamed_weights(config, files).counterparts)
    if config.tie_embeddings and HEAD in tensors:  # stored under either name, or both
        tensors.setdefault(config.embeddings, tensors.pop(HEAD))
    weights = Translated(tensors)
    found = weights.shapes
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


def load_weights(model: LanguageModel, weights: Weights, backend: Backend) -> None:
    """Load the frozen weights a chunk at a time, straight into their final place and format."""
    frozen = {name: x for name, x in model.slots().items() if not x.weight.requires_grad}
    oriented, loader = reoriented(weights, frozen), DeviceRunner(backend)
    for path, layer in fused_linears(model):
        for part in layer.parts if not layer.weight.requires_grad else ():
            name, stored = f"{path}{part}.weight", layer.format_of(part)
            if model.config.saved_in_nf4 and isinstance(stored, Nf4):
                stored.load_saved(part, bitsandbytes.SavedMatrix(weights, name), backend)
            else:
                stored.load(part, oriented.chunks(name), loader)
            if part in layer.row_norms:
                rows = (x.astype(np.float32) for x in stored.values(part, oriented.chunks(name)))
                fill(layer.row_norms[part], (np.linalg.norm(x, axis=1) for x in rows), backend)
            del frozen[name]
    for name, param in frozen.items():
        fill_slot(param, oriented.chunks(name), backend)
    for _, module in model.modules():
        for tensor, values in module.constants().items():
            fill(tensor, [values], backend)


def load_model(
    config: DecoderConfig,
    weights: Weights,
    adapter: SavedAdapter | None,
    backend: Backend,
    dtype: DType,
    stored: Mapping[str, DType] = MappingProxyType({}),
) -> LanguageModel:
    """Build a model on a device. `weights` must hold any embeddings that the adapter trained.

    `stored` is as in `choose_formats`.
    """
    model = LanguageModel(config, dtype)
    if adapter:
        params = attach(model, replace(adapter.settings, token_rows={}))
        values = reoriented(adapter.tensors, params)
        for name, param in params.items():
            fill_slot(param, values.chunks(name), backend)
    choose_formats(model, backend, stored)
    load_weights(model, weights, backend)
    return model
