"""Checking a checkpoint's weights against its config, and loading them onto a device."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest

import numpy as np

from engine.backends.protocol import Backend
from engine.errors import InputError, placed
from engine.formats import bitsandbytes
from engine.formats.huggingface import ModelFiles, is_vision
from engine.formats.peft import SavedAdapter
from engine.formats.weights import (
    Counterpart,
    OnDevice,
    Translated,
    Weights,
    check_shapes,
    chunk_bounds,
    reoriented,
)
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.graph.tensor import Tensor
from engine.models.config import HEAD, DecoderConfig
from engine.models.decoder import LanguageModel
from engine.models.nf4_quantizer import Quantizer
from engine.nn.adapters import attach, linear_layers, pad_weights_for_lora
from engine.nn.linear import SCORE, FusedLinear, fused_linears
from engine.nn.storage import fill, fill_slot
from engine.ops.nf4 import Stored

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


def quantized_matrices(model: LanguageModel) -> dict[str, Stored[Tensor]]:
    return {
        f"{path}{part}.weight": matrix
        for path, layer in fused_linears(model)
        for part, matrix in layer.quantized.items()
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
        expected = quantized_matrices(meta_model(config)).keys()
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
    quantized, params = quantized_matrices(model), model.slots()
    oriented = reoriented(weights, params)
    if model.config.saved_in_nf4:
        for name, matrix in quantized.items():
            saved = bitsandbytes.SavedMatrix(weights, name)
            scale_codes, numbers = saved.scales()
            for part, chunks in zip(matrix, (saved.codes(), [scale_codes], [numbers]), strict=True):
                fill(part, chunks, backend)
    elif quantized:
        quantizer = Quantizer(backend)
        for name, matrix in quantized.items():
            quantizer.load(matrix, oriented.chunks(name))
    for name, param in params.items():
        if name not in quantized and not param.weight.requires_grad:
            fill_slot(param, oriented.chunks(name), backend)
    for _, module in model.modules():
        for tensor, values in module.constants().items():
            fill(tensor, [values], backend)
    for _, layer in fused_linears(model):
        for name, norms in layer.row_norms.items():
            rows = (x.astype(np.float32) for x in _loaded_rows(layer, name))
            fill(norms, (np.linalg.norm(x, axis=1) for x in rows), backend)


def _loaded_rows(layer: FusedLinear, part: str) -> Iterator[HostArray]:
    param = layer.own_slots()[f"{part}.weight"]
    if param.weight.data is not None:
        return OnDevice({part: param.within(param.weight.data)}).chunks(part)
    matrix, width = Stored(*(x.numpy() for x in layer.quantized[part])), layer.in_features
    return (
        bitsandbytes.dequantized(matrix, start * width, stop * width).reshape(-1, width)
        for start, stop in chunk_bounds(param.shape)
    )


def load_model(
    config: DecoderConfig,
    weights: Weights,
    adapter: SavedAdapter | None,
    backend: Backend,
    dtype: DType,
) -> LanguageModel:
    """Build a model on a device. `weights` must hold any embeddings that the adapter trained."""
    model = LanguageModel(config, dtype)
    if adapter:
        params = attach(model, replace(adapter.settings, token_rows={}))
        values = reoriented(adapter.tensors, params)
        for name, param in params.items():
            fill_slot(param, values.chunks(name), backend)
    if backend.fuses_lora:
        pad_weights_for_lora(model)
    load_weights(model, weights, backend)
    return model
