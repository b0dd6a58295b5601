"""From a model's name to a checked model with its weights on a device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from engine.backends.protocol import Backend
from engine.data.encoding import Encoder
from engine.errors import InputError
from engine.formats import bitsandbytes
from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG, DESCRIPTIONS, ModelFiles, locate
from engine.formats.peft import ADAPTER_FILES, SavedAdapter
from engine.formats.safetensors import TensorFiles, check_shapes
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
    config = ConfigFile(read_json(path), path)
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


def _quantized(model: LanguageModel) -> dict[str, Stored[Tensor]]:
    return {
        f"{path}{part}.weight": matrix
        for path, layer in projections(model)
        for part, matrix in layer.quantized.items()
    }


def checked_weights(model: LanguageModel, files: ModelFiles) -> TensorFiles:
    """The checkpoint's tensors, provided that they are exactly those that `model` needs."""
    config, weights = model.config, files.weights(model.config.saved_in_nf4)
    # Older checkpoints store the rotary frequencies, and some a tied head a second time.
    found = {name: x.shape for name, x in weights.entries.items() if not name.endswith(".inv_freq")}
    if config.tied and HEAD in found and EMBEDDINGS in found:
        pieces = zip_longest(weights.pieces(HEAD), weights.pieces(EMBEDDINGS), fillvalue=())
        if not all(np.array_equal(a, b) for a, b in pieces):
            message = f"tie_word_embeddings is set, but {HEAD} differs from the embeddings"
            raise InputError(message, files.folder)
        del found[HEAD]
    if config.saved_in_nf4:
        saved = bitsandbytes.saved_matrices(weights)
        alike = {name for name, matrix in saved.items() if matrix.group == config.nf4_group}
        if odd := (saved.keys() - alike) | (alike ^ _quantized(model).keys()):
            message = f"{min(odd)} is stored otherwise than expected: all of the blocks' linear "
            raise InputError(message + "layers, and no others, must be in NF4", files.folder)
        parts = {part for matrix in saved.values() for part in matrix.parts}
        found = {name: shape for name, shape in found.items() if name not in parts}
        found |= {name: matrix.shape for name, matrix in saved.items()}
    check_shapes(found, {name: slot.shape for name, slot in model.slots().items()}, files.folder)
    return weights


def load_weights(model: LanguageModel, files: ModelFiles, backend: Backend) -> None:
    """A piece at a time, each straight into its final place and form."""
    weights, quantized = checked_weights(model, files), _quantized(model)
    fill(model.model.frequencies, [np.array(model.config.rope_frequencies)], backend)
    if model.config.saved_in_nf4:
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
        raise InputError(error.message, adapter.folder) from None
    return slots, adapter.values(slots)


@dataclass(frozen=True)
class Checkpoint:
    """What a MODEL argument stands for: a base model, and perhaps an adapter on it."""

    base: ModelFiles
    config: DecoderConfig
    adapter: SavedAdapter | None

    @staticmethod
    def open(name: str, base: str | None = None) -> Checkpoint:
        """`base` replaces the base model that an adapter names."""
        files = ModelFiles.open(locate(name, Path.cwd()))
        adapter = SavedAdapter.find(files)
        if adapter and base:
            files = ModelFiles.open(locate(base, Path.cwd()))
        elif adapter and adapter.base:
            try:
                files = ModelFiles.open(locate(adapter.base, Path.cwd()), adapter.revision)
            except InputError as error:
                message = (
                    f"its base model cannot be opened ({error}); if that has moved, "
                    "correct base_model_name_or_path in adapter_config.json"
                )
                raise InputError(message, adapter.folder) from None
        elif adapter:
            raise InputError("the adapter does not name its base model", adapter.folder)
        files = files.whole_model()
        return Checkpoint(files, read_config(files), adapter)

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter's own tokenizer comes first: it has the template that it was trained with."""
        if self.adapter and (self.adapter.folder / "tokenizer.json").exists():
            return self.adapter.folder
        return self.base.folder

    def files(self) -> list[Path]:
        """Those in its folders that a model or an adapter is made of."""
        folders = [self.base.folder, *([self.adapter.folder] if self.adapter else [])]
        patterns = (*DESCRIPTIONS, *ADAPTER_FILES, "*.safetensors")
        return [path for folder in folders for name in patterns for path in folder.glob(name)]

    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer_folder, self.config.vocabulary, self.config.context)

    def load(self, backend: Backend, dtype: DType) -> LanguageModel:
        """An adapter that was trained on a quantized base runs on one."""
        quantize = self.adapter and self.adapter.trained_on_nf4
        model = LanguageModel(in_nf4(self.config) if quantize else self.config, dtype)
        if self.adapter:
            slots, values = attach_saved(model, self.adapter)
            for name, slot in slots.items():
                fill_slot(slot, [values[name]], backend)
        load_weights(model, self.base, backend)
        return model
