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
    A pin holds when the recipe leaves that choice to us (see `pins.pinnable`), and a resumed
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
    optimizer, task = recipe["optimizer"], recipe["task"]["name"]
    has_head = task in ("classify", "regress")
    with_lora, without = (2e-4, 2e-5) if task == "sft" or has_head else (5e-6, 1e-6)
    if optimizer["lr"] == (with_lora if recipe["lora"] else without):
        pins["lr auto"] = optimizer["lr"]
    if optimizer["warmup_ratio"] == 0.03:
        pins["warmup_ratio default"] = optimizer["warmup_ratio"]
    if has_head:
        optimizer["head_lr_ratio"] = 1.0
    if state.get("written"):  # its training is over
        validation = {} if state["exact_match"] is None else {"exact_match": state["exact_match"]}
        state["final"] = {"validation": validation}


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
