"""From a checkpoint's files to a model with its weights on a device."""

from __future__ import annotations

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
    reoriented,
    spans,
)
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.graph.tensor import Tensor
from engine.models.config import HEAD, DecoderConfig
from engine.models.decoder import LanguageModel
from engine.models.quantizing import Quantizer
from engine.nn.adapting import attach, frame_weights, linear_layers
from engine.nn.layers import SCORE, Projections, projections
from engine.nn.storage import fill, fill_slot
from engine.ops.nf4 import Stored

# What older checkpoints have in place of the decoder's prefix.
OLDER_PREFIXES = {"transformer.": "", "model.language_model.": "language_model.model."}


def skeleton(config: DecoderConfig) -> LanguageModel:
    """For its names and shapes."""
    return LanguageModel(config, dtypes.float32)


@lru_cache(8)
def stored_shapes(config: DecoderConfig) -> Mapping[str, tuple[int, ...]]:
    """The shapes of a model's weights in a checkpoint, by name and in the model's order."""
    return {name: slot.stored_shape for name, slot in skeleton(config).slots().items()}


def in_nf4(config: DecoderConfig) -> DecoderConfig:
    return replace(config, nf4_group=config.nf4_group or bitsandbytes.GROUP)


def quantized_matrices(model: LanguageModel) -> dict[str, Stored[Tensor]]:
    return {
        f"{path}{part}.weight": matrix
        for path, layer in projections(model)
        for part, matrix in layer.quantized.items()
    }


def stored_name(name: str, config: DecoderConfig, stored: Weights) -> str:
    """What a checkpoint like `stored` calls a tensor of the model's."""
    prefix = config.spelt("model") + "."
    if (
        prefix not in OLDER_PREFIXES
        or config.spelt("model.norm.weight") in stored.forms
        or name == SCORE
    ):
        return name
    older = OLDER_PREFIXES[prefix]
    if name.startswith(prefix):
        return older + name.removeprefix(prefix)
    return older.removesuffix("model.") + name


def stored_config(config: DecoderConfig, files: ModelFiles) -> DecoderConfig:
    """Correct a configuration where the weights know better, provided that they fit it.

    As in transformers, a head that differs from the embeddings is not tied to them, whatever the
    flag says. The linear layers that are in NF4 are those that are stored so.
    """
    weights = _renamed_weights(config, files)
    if config.tied and not config.labels and {HEAD, config.embeddings} <= weights.forms.keys():
        pieces = zip_longest(weights.pieces(HEAD), weights.pieces(config.embeddings), fillvalue=())
        config = replace(config, tied=all(np.array_equal(a, b) for a, b in pieces))
    if config.saved_in_nf4:
        layers = linear_layers(skeleton(config))
        plain = (x for x in layers if f"{x}.weight.absmax" not in weights.forms)
        config = replace(config, nf4_skipped=tuple(plain))
    checked_weights(config, files)
    return config


def require_enough_bytes(config: DecoderConfig, files: ModelFiles) -> None:
    """Stop if files that are yet to be downloaded are too small for what `config` describes."""
    sizes = [files.size(shard) for shard in files.shards()]
    count = sum(map(math.prod, stored_shapes(config).values()))
    held = sum(filter(None, sizes))
    if None not in sizes and held < count * (0.5 if config.saved_in_nf4 else 2):
        message = f"its config.json describes {count:,} weights, and its files have {held:,} bytes"
        raise InputError(message, files.name)


def _renamed_weights(config: DecoderConfig, files: ModelFiles) -> Translated:
    """The checkpoint's tensors by the model's names, without any vision tower."""
    stored = files.weights(config.saved_in_nf4)
    ours = {stored_name(name, config, stored): name for name in (*stored_shapes(config), HEAD)}

    def renamed(name: str) -> str:
        weight, dot, part = name.partition(".weight.")  # of a quantized one
        return ours.get(f"{weight}.weight", name) + f".{part}" if dot else ours.get(name, name)

    return Translated(
        {renamed(x): Counterpart(stored, x) for x in stored.forms if not is_vision(x)}
    )


def checked_weights(config: DecoderConfig, files: ModelFiles) -> Weights:
    """The checkpoint's tensors by the model's names, provided that they are exactly its own."""
    tensors = dict(_renamed_weights(config, files).counterparts)
    if config.tied and HEAD in tensors:  # the one table may be stored under either name, or both
        tensors.setdefault(config.embeddings, tensors.pop(HEAD))
    weights = Translated(tensors)
    found = weights.shapes
    if config.saved_in_nf4:
        with placed(files.folder):
            saved = bitsandbytes.saved_matrices(weights)
        alike = {name for name, matrix in saved.items() if matrix.group == config.nf4_group}
        if odd := (saved.keys() - alike) | (alike ^ quantized_matrices(skeleton(config)).keys()):
            message = f"{min(odd)} is stored otherwise than expected: a quantized weight must be "
            message += "in NF4 as config.json describes it, and belong to a block's linear layer"
            raise InputError(message, files.folder)
        parts = {part for matrix in saved.values() for part in matrix.parts}
        found = {name: shape for name, shape in found.items() if name not in parts}
        found |= {x: y.shape[:: -1 if config.transposed else 1] for x, y in saved.items()}
    check_shapes(found, stored_shapes(config), files.folder)
    return weights


def load_weights(model: LanguageModel, weights: Weights, backend: Backend) -> None:
    """The frozen ones, a piece at a time, each straight into its final place and form."""
    quantized, slots = quantized_matrices(model), model.slots()
    oriented = reoriented(weights, slots)
    if model.config.saved_in_nf4:
        for name, matrix in quantized.items():
            saved = bitsandbytes.SavedMatrix(weights, name)
            scale_codes, numbers = saved.scales()
            for part, pieces in zip(matrix, (saved.codes(), [scale_codes], [numbers]), strict=True):
                fill(part, pieces, backend)
    elif quantized:
        quantizer = Quantizer(backend)
        for name, matrix in quantized.items():
            quantizer.load(matrix, oriented.pieces(name))
    for name, slot in slots.items():
        if name not in quantized and not slot.weight.requires_grad:
            fill_slot(slot, oriented.pieces(name), backend)
    for _, module in model.modules():
        for tensor, values in module.constants().items():
            fill(tensor, [values], backend)
    for _, layer in projections(model):
        for name, lengths in layer.row_lengths.items():
            rows = (x.astype(np.float32) for x in _loaded_rows(layer, name))
            fill(lengths, (np.linalg.norm(x, axis=1) for x in rows), backend)


def _loaded_rows(layer: Projections, part: str) -> Iterator[HostArray]:
    slot = layer.own_slots()[f"{part}.weight"]
    if slot.weight.data is not None:
        return OnDevice({part: slot.within(slot.weight.data)}).pieces(part)
    matrix, width = Stored(*(x.numpy() for x in layer.quantized[part])), layer.inputs
    return (
        bitsandbytes.dequantised(matrix, start * width, stop * width).reshape(-1, width)
        for start, stop in spans(slot.shape)
    )


def load_model(
    config: DecoderConfig,
    weights: Weights,
    adapter: SavedAdapter | None,
    backend: Backend,
    dtype: DType,
) -> LanguageModel:
    """`weights` have any rows of their tables that the adapter trained; see `with_tables_of`."""
    model = LanguageModel(config, dtype)
    if adapter:
        slots = attach(model, replace(adapter.settings, token_rows={}))
        values = reoriented(adapter.tensors, slots)
        for name, slot in slots.items():
            fill_slot(slot, values.pieces(name), backend)
    if backend.joins_adapters:
        frame_weights(model)
    load_weights(model, weights, backend)
    return model
