"""GGUF files as models to run, so that what ships is what gets measured."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from engine.backends.protocol import Backend
from engine.data.encoding import Encoder
from engine.errors import InputError
from engine.formats.gguf.container import GgufFile
from engine.formats.gguf.tokenizer import GgufTokenizer
from engine.formats.huggingface import ModelFiles, is_gguf, locate
from engine.formats.peft import PREFIX, SavedAdapter
from engine.formats.weights import check_shapes
from engine.graph import dtypes
from engine.graph.dtypes import DType
from engine.models.checkpoint import Checkpoint, open_base
from engine.models.config import DecoderConfig
from engine.models.decoder import LanguageModel
from engine.models.gguf_layout import ROPE_DIVISORS, config_from_gguf, from_gguf, gguf_name
from engine.models.loading import load_model
from engine.nn import lora

ALPHA, BASE, REVISION = (
    "adapter.lora.alpha",
    "general.base_model.0.name",
    "general.base_model.0.version",
)


@dataclass(frozen=True)
class GgufCheckpoint:
    file: GgufFile
    config: DecoderConfig
    adapter: SavedAdapter | None = None

    @staticmethod
    def of(file: GgufFile) -> GgufCheckpoint:
        if is_adapter(file):
            raise InputError("a base must be a whole model, and this is an adapter", file.path)
        if file.metadata.get("split.count") not in (None, 0, 1):
            raise InputError(
                "this is one part of a model; join them with llama-gguf-split --merge", file.path
            )
        config = config_from_gguf(file)
        if config.layers > len(file.tensors):
            raise InputError(f"it lacks the weights of its {config.layers:,} layers", file.path)
        slots = LanguageModel(config, dtypes.float32).slots()
        expected = {gguf_name(name): slot.shape for name, slot in slots.items()}
        if ROPE_DIVISORS in file.tensors:
            expected[ROPE_DIVISORS] = (config.head_size // 2,)
        check_shapes(file.shapes, expected, file.path)
        return GgufCheckpoint(file, config)

    def encoder(self) -> Encoder:
        tokenizer = GgufTokenizer(self.file.metadata, self.file.path)
        return Encoder(tokenizer, self.config.vocabulary, self.config.context)

    def files(self) -> list[Path]:
        return [self.file.path, *([self.adapter.path] if self.adapter else [])]

    def load(self, backend: Backend, dtype: DType) -> LanguageModel:
        names = LanguageModel(self.config, dtype).slots()
        weights = from_gguf(self.file, names, self.config)
        return load_model(self.config, weights, self.adapter, backend, dtype)


def is_adapter(file: GgufFile) -> bool:
    return bool(file.metadata.get("general.type") == "adapter")


def open_with_gguf(name: str, base: str | None) -> Checkpoint | GgufCheckpoint:
    """A model, or an adapter on a base, of which at least one is a GGUF file."""
    if base and not is_gguf(Path(name)):
        adapter = SavedAdapter.find(ModelFiles.open(locate(name, Path.cwd())))
        return replace(GgufCheckpoint.of(GgufFile(Path(base))), adapter=adapter)
    file = GgufFile(Path(name))
    if not is_adapter(file):
        return GgufCheckpoint.of(file)
    model: Checkpoint | GgufCheckpoint
    if base and is_gguf(Path(base)):
        model = GgufCheckpoint.of(GgufFile(Path(base)))
    else:
        named, revision = (file.metadata.get(key) for key in (BASE, REVISION))
        model = open_base(file.path, named and str(named), revision and str(revision), base)
    return replace(model, adapter=_adapter(file, model.config))


def _adapter(file: GgufFile, config: DecoderConfig) -> SavedAdapter:
    model = LanguageModel(config, dtypes.float32)
    layers = lora.targeted(model, lora.linear_names(model))
    ranks = {x: file.shapes.get(gguf_name(x + lora.A_SUFFIX), (0,))[0] for x in sorted(layers)}
    targets, rank = tuple(x for x in ranks if ranks[x]), max(ranks.values())
    alpha = file.metadata.get(ALPHA) or rank
    if not targets or not isinstance(alpha, int | float):
        raise InputError("it holds no LoRA weights of this model's linear layers", file.path)
    settings = lora.LoraSettings(rank, alpha, targets)
    slots = lora.attach(model, settings)
    check_shapes(file.shapes, {gguf_name(x): slot.shape for x, slot in slots.items()}, file.path)
    tensors = from_gguf(file, [PREFIX + name for name in slots], config)
    return SavedAdapter(file.path, None, None, settings, tensors)
