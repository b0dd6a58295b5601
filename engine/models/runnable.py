"""Opening a model for inference, whether it is a Hugging Face model, an adapter or GGUF."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from engine.errors import InputError
from engine.formats.huggingface import is_gguf
from engine.models.pretrained import PretrainedModel

if TYPE_CHECKING:
    from engine.models.gguf.model import GgufModel

Runnable: TypeAlias = "PretrainedModel | GgufModel"  # a model that can be loaded for inference


def peek_runnable(name: str, revision: str | None = None) -> Runnable:
    """Open a model or an adapter without downloading its weights."""
    return (
        open_runnable(name) if is_gguf(Path(name)) else PretrainedModel.peek(name, None, revision)
    )


def open_runnable(name: str, base: str | None = None) -> Runnable:
    """Open a model or an adapter. `base` overrides the base model that an adapter names."""
    if is_gguf(Path(name)) or (base and is_gguf(Path(base))):
        from engine.models.gguf.model import open_with_gguf  # imports gguf only if needed

        model = open_with_gguf(name, base)
    else:
        model = PretrainedModel.open(name, base)
    if base and model.adapter is None:
        raise InputError("‹base› has no effect, as this is a whole model", name)
    return model
