"""Running GGUF files as models, so that evaluation measures the file that ships."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from engine.backends.protocol import Backend
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError, placed
from engine.formats.gguf.container import GgufFile
from engine.formats.gguf.tokenizer import GgufTokenizer
from engine.formats.huggingface import ModelFiles, is_gguf, locate
from engine.formats.peft import SavedAdapter
from engine.formats.tokenizer import DEFINITION, SavedTokenizer, TokenizerFolder
from engine.formats.weights import InMemory, Weights, check_shapes, joined
from engine.graph.dtypes import DType
from engine.models.config import ModelConfig
from engine.models.gguf.config import ROPE_TENSORS, config_from_gguf
from engine.models.gguf.tensors import GgufLayout
from engine.models.language_model import LanguageModel
from engine.models.loading import expert_stacks, load_model, meta_model, stored_shapes
from engine.models.patched_weights import config_with_adapter, with_saved_embeddings
from engine.models.pretrained import PretrainedModel, open_base
from engine.nn.adapters import attach
from engine.nn.lora import A_SUFFIX, B_SUFFIX, LoraConfig, unstacked_b

ALPHA = "adapter.lora.alpha"
BASE, REVISION = "general.base_model.0.name", "general.base_model.0.version"


@dataclass(frozen=True)
class GgufModel:
    """A model read from a GGUF file, perhaps with an adapter."""

    file: GgufFile
    base_config: ModelConfig
    adapter: SavedAdapter | None = None

    @staticmethod
    def of(file: GgufFile) -> "GgufModel":
        if is_adapter(file):
            raise InputError("a base must be a whole model, and this is an adapter", file.path)
        if file.metadata.get("split.count") not in (None, 0, 1):
            message = "this is one part of a model; join them with llama-gguf-split --merge"
            raise InputError(message, file.path)
        config = config_from_gguf(file.metadata, file, file.path)
        if (layers := config.num_layers) > len(file.tensors):
            raise InputError(f"it lacks the weights of its {layers:,} layers", file.path)
        found = {name: x for name, x in file.shapes.items() if name not in ROPE_TENSORS}
        check_shapes(found, GgufLayout(config).shapes(stored_shapes(config)), file.path)
        return GgufModel(file, config)

    @cached_property
    def config(self) -> ModelConfig:
        return config_with_adapter(self.adapter, self.base_config)

    def example_tokenizer(self) -> ExampleTokenizer:
        tokenizer: SavedTokenizer = GgufTokenizer(self.file.metadata, self.file.path)
        if self.adapter and (self.adapter.path / DEFINITION).exists():
            tokenizer = TokenizerFolder(self.adapter.path, self.adapter.path)
        sizes = self.config.vocab_size, self.config.max_position_embeddings
        return ExampleTokenizer(tokenizer, *sizes, sentence=self.config.sentence)

    def files(self) -> list[Path]:
        return [self.file.path, *([self.adapter.path] if self.adapter else [])]

    def base_weights(self) -> Weights:
        """Return the weights that the adapter applies to, with any embeddings that it replaces."""
        weights = GgufLayout(self.base_config).from_gguf(self.file, stored_shapes(self.base_config))
        return (
            with_saved_embeddings(self.adapter, weights, self.config) if self.adapter else weights
        )

    def stored_dtypes(self) -> dict[str, DType]:
        """Return no dtypes, as every weight is converted."""
        return {}

    def load(self, backend: Backend, dtype: DType) -> LanguageModel:
        return load_model(self.config, self.base_weights(), self.adapter, backend, dtype)


def is_adapter(file: GgufFile) -> bool:
    return bool(file.metadata.get("general.type") == "adapter")


def open_with_gguf(name: str, base: str | None) -> PretrainedModel | GgufModel:
    """Open a model, or an adapter on a base, where at least one of them is a GGUF file."""
    if base and not is_gguf(Path(name)):
        adapter = SavedAdapter.find(ModelFiles.open(locate(name, Path.cwd())))
        plain = GgufModel.of(GgufFile(Path(base)))
        return replace(plain, adapter=adapter and adapter.named_for(plain.base_config.base_prefix))
    file = GgufFile(Path(name))
    if not is_adapter(file):
        return GgufModel.of(file)
    model: PretrainedModel | GgufModel
    if base and is_gguf(Path(base)):
        model = GgufModel.of(GgufFile(Path(base)))
    else:
        base_name, revision = (file.metadata.get(key) for key in (BASE, REVISION))
        model = open_base(file.path, base_name and str(base_name), revision and str(revision), base)
        model = model.resolved()
    return replace(model, adapter=_read_adapter(file, model.base_config))


def _read_adapter(file: GgufFile, config: ModelConfig) -> SavedAdapter:
    """Read a GGUF LoRA adapter. llama.cpp scales each layer by alpha over that layer's rank."""
    layout, shapes, alpha = GgufLayout(config), file.shapes, file.metadata.get(ALPHA) or 0
    found = {path: shapes.get(f"{x[0].name}.weight.lora_b") for path, x in layout.modules.items()}
    ranks = {path: shape[-1] for path, shape in found.items() if shape and shape[-1]}
    if not ranks or not isinstance(alpha, int | float):
        raise InputError("it holds no LoRA weights of this model's layers", file.path)
    by_path = {re.escape(path): rank for path, rank in ranks.items()}
    settings = LoraConfig(max(ranks.values()), alpha, tuple(ranks), rank_pattern=by_path)
    if not alpha:  # the scale is then 1
        settings = replace(settings, alpha_pattern=by_path)
    with placed(file.path):
        params = attach(meta_model(config), settings)
    stacks = {x.removesuffix(".weight") + B_SUFFIX: y for x, y in expert_stacks(config).items()}
    stored = {name: param.stored_shape for name, param in params.items()}
    stored |= {
        k: (x.experts * x.rows, stored[k][1] // x.experts) for k, x in stacks.items() if k in stored
    }
    check_shapes(shapes, layout.shapes(stored), file.path)
    for first, *others in (layout.conversions(x) for x in stored if x.endswith(A_SUFFIX)):
        if not all(np.array_equal(file.read(first.name), file.read(x.name)) for x in others):
            problem = f"{first.name} and {others[0].name} differ, and are one layer in this base"
            raise InputError(f"{problem}; name a GGUF file as its ‹base›", file.path)
    tensors = layout.from_gguf(file, stored)
    as_in_peft = {
        k: unstacked_b(tensors.read(k), x.experts) for k, x in stacks.items() if k in stored
    }
    return SavedAdapter(file.path, None, None, settings, joined(tensors, InMemory(as_in_peft)))
