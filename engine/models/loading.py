"""From a model's name to a checked model with its weights on a device."""

from __future__ import annotations

from dataclasses import replace
from itertools import zip_longest

import numpy as np

from engine.backends.protocol import Backend
from engine.errors import InputError
from engine.formats import bitsandbytes
from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG, ModelFiles
from engine.formats.peft import SavedAdapter
from engine.formats.safetensors import TensorFiles
from engine.formats.weights import Weights, check_shapes
from engine.graph.dtypes import DType, HostArray
from engine.graph.tensor import Tensor
from engine.models import llama
from engine.models.config import ConfigFile, DecoderConfig
from engine.models.decoder import LanguageModel
from engine.models.quantizing import Quantizer
from engine.nn import lora
from engine.nn.layers import projections
from engine.nn.module import Slot
from engine.nn.storage import fill, fill_slot
from engine.ops.nf4 import Stored

FAMILIES = {"llama": llama.read_config}
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_config(files: ModelFiles) -> DecoderConfig:
    path = files.fetch(CONFIG)
    return decoder_config(ConfigFile(read_json(path), path))


def decoder_config(config: ConfigFile) -> DecoderConfig:
    family = str(config.get("model_type"))
    if family not in FAMILIES:
        raise config.error(
            f"the architecture '{family}' is not supported; expected {', '.join(FAMILIES)}"
        )
    if not config.get("quantization_config"):
        return FAMILIES[family](config)
    group = _saved_nf4_group(config.section("quantization_config"))
    return replace(FAMILIES[family](config), nf4_group=group, saved_in_nf4=True)


def _saved_nf4_group(settings: ConfigFile) -> int:
    is_4bit = settings.get("quant_method") == "bitsandbytes" and settings.get("load_in_4bit")
    if not is_4bit or settings.get("bnb_4bit_quant_type") != "nf4":
        raise settings.error(
            "the only quantized checkpoints that load are bitsandbytes' NF4; use the original one"
        )
    return bitsandbytes.GROUP if settings.get("bnb_4bit_use_double_quant") else 1


def in_nf4(config: DecoderConfig) -> DecoderConfig:
    return replace(config, nf4_group=config.nf4_group or bitsandbytes.GROUP)


def quantized_matrices(model: LanguageModel) -> dict[str, Stored[Tensor]]:
    return {
        f"{path}{part}.weight": matrix
        for path, layer in projections(model)
        for part, matrix in layer.quantized.items()
    }


def checked_weights(model: LanguageModel, files: ModelFiles) -> TensorFiles:
    """The checkpoint's tensors, provided that they are exactly those that `model` needs."""
    config, weights = model.config, files.weights(model.config.saved_in_nf4)
    # Older checkpoints store the rotary frequencies, and some a tied head a second time.
    found = {name: x for name, x in weights.shapes.items() if not name.endswith(".inv_freq")}
    if config.tied and HEAD in found and EMBEDDINGS in found:
        pieces = zip_longest(weights.pieces(HEAD), weights.pieces(EMBEDDINGS), fillvalue=())
        if not all(np.array_equal(a, b) for a, b in pieces):
            message = f"tie_word_embeddings is set, but {HEAD} differs from the embeddings"
            raise InputError(message, files.folder)
        del found[HEAD]
    if config.saved_in_nf4:
        saved = bitsandbytes.saved_matrices(weights)
        alike = {name for name, matrix in saved.items() if matrix.group == config.nf4_group}
        if odd := (saved.keys() - alike) | (alike ^ quantized_matrices(model).keys()):
            message = f"{min(odd)} is stored otherwise than expected: all of the blocks' linear "
            raise InputError(message + "layers, and no others, must be in NF4", files.folder)
        parts = {part for matrix in saved.values() for part in matrix.parts}
        found = {name: shape for name, shape in found.items() if name not in parts}
        found |= {name: matrix.shape for name, matrix in saved.items()}
    check_shapes(found, {name: slot.shape for name, slot in model.slots().items()}, files.folder)
    return weights


def load_weights(model: LanguageModel, weights: Weights, backend: Backend) -> None:
    """A piece at a time, each straight into its final place and form."""
    quantized = quantized_matrices(model)
    fill(model.model.frequencies, [np.array(model.config.rope_frequencies)], backend)
    if model.config.saved_in_nf4:
        assert isinstance(weights, TensorFiles)
        for name, matrix in quantized.items():
            saved = bitsandbytes.SavedMatrix(weights, name)
            scale_codes, numbers = saved.scales()
            for part, pieces in zip(matrix, (saved.codes(), [scale_codes], [numbers]), strict=True):
                fill(part, pieces, backend)
    elif quantized:
        quantizer = Quantizer(backend)
        for name, matrix in quantized.items():
            quantizer.load(matrix, weights.pieces(name))
    for name, slot in model.slots().items():
        if name not in quantized:
            fill_slot(slot, weights.pieces(name), backend)


def attach_saved(
    model: LanguageModel, adapter: SavedAdapter
) -> tuple[dict[str, Slot], dict[str, HostArray]]:
    """Give `model` the adapter's layers. Returns their slots, and the values that belong there."""
    try:
        slots = lora.attach(model, adapter.settings)
    except InputError as error:
        raise InputError(error.message, adapter.path) from None
    return slots, adapter.values(slots)


def load_model(
    config: DecoderConfig,
    weights: Weights,
    adapter: SavedAdapter | None,
    backend: Backend,
    dtype: DType,
) -> LanguageModel:
    model = LanguageModel(config, dtype)
    if adapter:
        slots, values = attach_saved(model, adapter)
        for name, slot in slots.items():
            fill_slot(slot, [values[name]], backend)
    load_weights(model, weights, backend)
    return model
