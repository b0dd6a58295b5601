"""What a GGUF file holds besides its weights and sizes, for a model that chats or embeds."""

from pathlib import Path
from typing import Any

from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.formats import ollama
from engine.formats.gguf.wordpiece import wordpiece_metadata
from engine.models.config import ModelConfig
from engine.models.gguf.config import expressible
from engine.quantize.gguf_chat import GgufChatMetadata


class GgufEmbeddingMetadata:
    """The metadata that llama.cpp and Ollama need to embed, with warnings of where they differ."""

    has_modelfile = True

    def __init__(self, config: ModelConfig, tokenizer: ExampleTokenizer, folder: Path):
        expressible(config, folder)
        assert config.encoder is not None
        sizes = tokenizer.vocab_size, config.encoder.type_vocab_size
        self.metadata: dict[str, Any] = wordpiece_metadata(tokenizer.saved, *sizes)
        has_prompts = bool(config.sentence and config.sentence.has_prompts)
        self.warnings = ["GGUF holds no prompts; put them before each text yourself"] * has_prompts

    def modelfile(self, gguf_file: Path) -> str:
        return ollama.modelfile(gguf_file.name, None, None, [])


GgufMetadata = GgufChatMetadata | GgufEmbeddingMetadata


def gguf_metadata(
    config: ModelConfig, tokenizer: ExampleTokenizer, folder: Path, name: str
) -> GgufMetadata:
    """Return a model's metadata, or raise InputError if GGUF cannot hold the model."""
    if config.sentence:
        return GgufEmbeddingMetadata(config, tokenizer, folder)
    return GgufChatMetadata(config, tokenizer, folder, name)
