"""Writing a Hugging Face model folder."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from engine.data.encoding import Encoder
from engine.formats.files import read_json, write_json, written_aside
from engine.formats.huggingface import (
    CONFIG,
    DESCRIPTIONS,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
)
from engine.formats.safetensors import TensorWriter
from engine.formats.tokenizer import TokenizerFolder
from engine.formats.weights import Form
from engine.graph.dtypes import DType
from engine.models.checkpoint import Checkpoint
from engine.models.loading import EMBEDDINGS

SHARD_BYTES = 5 * 10**9


def is_model_file(path: Path) -> bool:
    """Whether `saving` writes files of this name, and so may replace this one."""
    names = (*DESCRIPTIONS, *TOKENIZER_FILES)
    return path.is_file() and (path.match("model*.safetensors") or path.name in names)


@contextmanager
def saving(
    output: Path,
    forms: Mapping[str, Form],
    like: Checkpoint,
    changes: Mapping[str, Any],
    speaking_as: Checkpoint | None = None,
    template: str | None = None,
) -> Iterator[TensorWriter]:
    """Yields the writer for `forms`. The folder appears once all of them are written.

    The model is configured `like` another but for `changes`, and has the tokenizer and the stop
    tokens of `speaking_as`, which is by default the same one.
    """
    speaker, dtype = speaking_as or like, forms[EMBEDDINGS].dtype
    config = read_json(like.base.folder / CONFIG)
    config |= dict.fromkeys(["dtype", *config.keys() & {"torch_dtype"}], dtype.name)
    shards = _shards(forms, _shard_bytes(like, dtype))
    with written_aside(output) as draft:
        draft.mkdir()
        write_json(draft / CONFIG, config | dict(changes))
        speaker.tokenizer.copy_to(draft, template)
        _write_generation_config(draft, speaker, like)
        if len(shards) > 1:
            index = {
                "metadata": {"total_size": sum(form.nbytes for form in forms.values())},
                "weight_map": {name: file for file, names in shards.items() for name in names},
            }
            write_json(draft / WEIGHTS_INDEX, index)
        yield TensorWriter({draft / file: part for file, part in shards.items()})


def _write_generation_config(folder: Path, speaker: Checkpoint, like: Checkpoint) -> None:
    """transformers stops only at the tokens named here, so the template's own is added to them."""
    path = speaker.base.folder / GENERATION_CONFIG
    settings = read_json(path) if path.exists() else {}
    if (saved := TokenizerFolder(folder, speaker.base.folder)).file.exists():
        stops = Encoder(saved, like.config.vocabulary, like.config.context).stop_ids()
        settings |= {"eos_token_id": stops[0] if len(stops) == 1 else stops} if stops else {}
    if settings:
        write_json(folder / GENERATION_CONFIG, settings)


def _shard_bytes(like: Checkpoint, dtype: DType) -> int:
    """A model that came in smaller shards keeps them about as large."""
    weights, sizes = like.base.weights(), Counter[Path]()
    for name, place in weights.places.items():
        sizes[place.file] += weights.forms[name].size * dtype.itemsize
    return min(SHARD_BYTES, max(sizes.values())) if len(sizes) > 1 else SHARD_BYTES


def _shards(forms: Mapping[str, Form], limit: int) -> dict[str, dict[str, Form]]:
    parts: list[dict[str, Form]] = [{}]
    filled = 0
    for name, form in forms.items():
        # The scales of a quantized weight follow it, and stay in its file.
        if filled and filled + form.nbytes > limit and name.endswith(".weight"):
            parts, filled = [*parts, {}], 0
        parts[-1][name] = form
        filled += form.nbytes
    if len(parts) == 1:
        return {WEIGHTS: parts[0]}
    return {f"model-{i:05}-of-{len(parts):05}.safetensors": x for i, x in enumerate(parts, 1)}
