"""From a model's name to a checked model with its weights on a device."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine.data.encoding import Encoder
from engine.errors import InputError
from engine.formats.files import read_json
from engine.formats.huggingface import CONFIG, DESCRIPTIONS, ModelFiles, locate
from engine.formats.peft import ADAPTER_FILES, SavedAdapter
from engine.formats.safetensors import TensorFiles, check_shapes
from engine.graph.array import Device
from engine.graph.dtypes import DType, HostArray
from engine.models import llama
from engine.models.config import ConfigFile, DecoderConfig
from engine.models.decoder import LanguageModel
from engine.nn import lora
from engine.nn.module import Slot
from engine.nn.storage import load_frozen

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
    if config.get("quantization_config"):
        raise config.error("quantized checkpoints are not supported; use the original weights")
    return FAMILIES[family](config)


def checked_weights(model: LanguageModel, files: ModelFiles) -> TensorFiles:
    """The checkpoint's tensors, provided that they are exactly those that `model` needs."""
    weights = files.weights()
    # Older checkpoints store the rotary frequencies, and some a tied head a second time.
    found = {name: x.shape for name, x in weights.entries.items() if not name.endswith(".inv_freq")}
    if model.config.tied and HEAD in found and EMBEDDINGS in found:
        if not np.array_equal(weights.read(HEAD), weights.read(EMBEDDINGS)):
            message = f"tie_word_embeddings is set, but {HEAD} differs from the embeddings"
            raise InputError(message, files.folder)
        del found[HEAD]
    check_shapes(found, {name: slot.shape for name, slot in model.slots().items()}, files.folder)
    return weights


def load_weights(model: LanguageModel, files: ModelFiles, device: Device) -> None:
    load_frozen(model.slots(), checked_weights(model, files).read, device)
    frequencies = {"frequencies": Slot.whole(model.model.frequencies)}
    load_frozen(frequencies, lambda _: np.array(model.config.rope_frequencies), device)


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

    def load(self, device: Device, dtype: DType) -> LanguageModel:
        model = LanguageModel(self.config, dtype)
        if self.adapter:
            slots, values = attach_saved(model, self.adapter)
            load_frozen(slots, values.__getitem__, device)
        load_weights(model, self.base, device)
        return model
