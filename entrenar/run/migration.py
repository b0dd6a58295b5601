"""Bringing the state of a run that an earlier release stored up to the current format."""

from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.formats.huggingface import ModelFiles
from engine.formats.peft import SavedAdapter
from engine.formats.weights import Weights
from engine.models.pretrained import PretrainedModel
from engine.train.checkpoints import Checkpoint


def migrate(state: dict[str, Any]) -> None:
    """Bring the content of a state.json up to the current format, in place.

    For format 1, each choice whose default has changed since is pinned to what the run began with.
    A pin holds when the recipe leaves that choice to us (see `resuming.pinnable`), and a resumed
    run keeps its pins.
    """
    if state.get("format_version") != 1:
        return
    recipe, pins = state["identity"]["recipe"], state["identity"]["pins"]
    if isinstance(recipe["data"].get("val"), float):
        pins["split prompt"] = recipe["data"]["split_by"] = "row"
    pins["special tokens error"] = recipe["data"]["special_tokens"] = "token"
    pins["chat setup auto"] = recipe["model"]["chat_setup"] = "none"
    pins["max_new_tokens auto"] = recipe["eval"]["max_new_tokens"]
    if "loss" in recipe["task"]:  # which only a regression has
        pins["standardize True"] = recipe["task"]["standardize"] = False


def holds_weights_of(result: Path, last: Checkpoint) -> bool:
    """Whether a result of format 1 has the final or the best weights of its last checkpoint."""
    kinds = ["weights", "best"] if (last.folder / "best.safetensors").exists() else ["weights"]
    try:
        adapter = SavedAdapter.find(ModelFiles.open(str(result)))
        found = adapter.tensors if adapter else PretrainedModel.open(str(result)).base_weights()
        return any(_includes(found, last.tensors(kind)) for kind in kinds)
    except InputError:
        return False


def _includes(found: Weights, saved: Weights) -> bool:
    pairs = (map(np.array_equal, found.chunks(name), saved.chunks(name)) for name in saved.infos)
    return saved.shapes.items() <= found.shapes.items() and all(map(all, pairs))
