"""Opening anything that can be run."""

from pathlib import Path
from typing import Protocol

from engine.backends.protocol import Backend
from engine.data.encoding import Encoder
from engine.errors import InputError
from engine.formats.huggingface import is_gguf
from engine.graph.dtypes import DType
from engine.models.checkpoint import Checkpoint
from engine.models.config import DecoderConfig
from engine.models.decoder import LanguageModel


class Runnable(Protocol):
    @property
    def config(self) -> DecoderConfig: ...

    def encoder(self) -> Encoder: ...

    def files(self) -> list[Path]: ...

    def load(self, backend: Backend, dtype: DType) -> LanguageModel: ...


def open_runnable(name: str, base: str | None = None) -> Runnable:
    """`base` replaces the base model that an adapter names."""
    if is_gguf(Path(name)) or (base and is_gguf(Path(base))):
        from engine.models.gguf_checkpoint import open_with_gguf  # others need not import gguf

        model = open_with_gguf(name, base)
    else:
        model = Checkpoint.open(name, base)
    if base and model.adapter is None:
        raise InputError("--base has no effect, as this is a whole model", name)
    return model
