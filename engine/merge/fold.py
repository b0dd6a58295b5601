"""Folding an adapter into its base model, one tensor at a time."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.errors import InputError, RunError
from engine.formats import huggingface
from engine.formats.files import read_json, write_json, written_aside
from engine.formats.safetensors import write_tensors
from engine.graph import dtypes
from engine.graph.dtypes import DType, HostArray
from engine.models.decoder import LanguageModel
from engine.models.loading import EMBEDDINGS, Checkpoint, attach_saved, checked_weights
from engine.nn.lora import A_SUFFIX, B_SUFFIX


class Folded(NamedTuple):
    layers: int
    dtype: DType
    nbytes: int


def is_model_file(path: Path) -> bool:
    """Whether `fold` writes files of this name, and so may replace this one."""
    names = (*huggingface.DESCRIPTIONS, *huggingface.TOKENIZER_FILES)
    return path.is_file() and (path.match("model*.safetensors") or path.name in names)


def fold(checkpoint: Checkpoint, output: Path, dtype: DType | None) -> Folded:
    """Sums in float32, and writes `dtype`, or else the base's types, in the base's shards."""
    base, adapter = checkpoint.base, checkpoint.adapter
    assert adapter is not None
    if checkpoint.config.saved_in_nf4:
        raise InputError("this base is quantized; name its original with --base", base.name)
    model = LanguageModel(checkpoint.config, dtypes.float32)
    _, factors = attach_saved(model, adapter)
    weights = checked_weights(model, base)
    layout = {
        name: (slot.shape, dtype or weights.entries[name].dtype)
        for name, slot in model.slots().items()
    }

    def merged(name: str) -> HostArray:
        values, layer = weights.read(name), name.removesuffix(".weight")
        if layer + A_SUFFIX in factors:
            values = values + adapter.settings.scale * (
                factors[layer + B_SUFFIX] @ factors[layer + A_SUFFIX]
            )
        with np.errstate(over="ignore"):
            values = values.astype(layout[name][1], copy=False)
        if not np.isfinite(values).all():
            raise RunError(f"the merged weight {name} is not finite in {values.dtype}")
        return values

    stored = layout[EMBEDDINGS][1]
    config = read_json(base.folder / huggingface.CONFIG)
    config |= {
        key: stored.name for key in ("dtype", "torch_dtype") if key in config or key == "dtype"
    }
    with written_aside(output) as draft:
        draft.mkdir()
        nbytes = _write_shards(
            draft, {name: weights.entries[name].file.name for name in layout}, layout, merged
        )
        write_json(draft / huggingface.CONFIG, config)
        huggingface.copy_tokenizer(checkpoint.tokenizer_folder, draft)
        if (base.folder / huggingface.GENERATION_CONFIG).exists():
            shutil.copyfile(
                base.folder / huggingface.GENERATION_CONFIG, draft / huggingface.GENERATION_CONFIG
            )
    return Folded(len(factors) // 2, stored, nbytes)


def _write_shards(
    folder: Path,
    shard_of: dict[str, str],
    layout: dict[str, tuple[tuple[int, ...], DType]],
    values: Callable[[str], HostArray],
) -> int:
    shards: dict[str, list[str]] = defaultdict(list)
    for name, shard in shard_of.items():
        shards[shard].append(name)
    nbytes = sum(
        write_tensors(folder / shard, {name: layout[name] for name in names}, values)
        for shard, names in shards.items()
    )
    if list(shards) != [huggingface.WEIGHTS]:
        index = {"metadata": {"total_size": nbytes}, "weight_map": shard_of}
        write_json(folder / huggingface.WEIGHTS_INDEX, index)
    return nbytes
