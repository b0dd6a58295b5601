"""Bringing the state of a run that an earlier release stored up to the current format."""

from pathlib import Path
from typing import Any

from engine.errors import placed
from engine.formats.files import read_json
from engine.formats.peft import SavedAdapter
from engine.formats.peft_config import lora_settings
from engine.formats.safetensors import TensorFiles
from engine.train.snapshots import STATE


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a state.json in the current format."""
    if state.get("format_version") == 1:
        _from_format_1(state)
    return state


def _from_format_1(state: dict[str, Any]) -> None:
    """Pin each choice whose default has changed since to what the run was started with.

    A pin holds when the recipe leaves that choice to us (see `resuming.pinnable`), and a resumed
    run keeps its pins.
    """
    recipe, pins = state["identity"]["recipe"], state["identity"]["pins"]
    if isinstance(recipe["data"].get("val"), float):
        pins["split prompt"] = recipe["data"]["split_by"] = "row"
    pins["special tokens error"] = recipe["data"]["special_tokens"] = "token"
    pins["chat setup auto"] = recipe["model"]["chat_setup"] = "none"
    pins["max_new_tokens auto"] = recipe["eval"]["max_new_tokens"]
    if recipe["task"]["name"] == "regress":
        pins["standardize True"] = recipe["task"]["standardize"] = False


def adapter_of_format_1(checkpoint: Path) -> SavedAdapter | None:
    """The adapter in a checkpoint of format 1, which has its weights but no PEFT folder."""
    if not (weights := checkpoint / "weights.safetensors").exists():
        return None
    if not (lora := read_json(checkpoint / STATE)["identity"]["recipe"]["lora"]):
        return None
    config = {key: lora[key] for key in ("rank_pattern", "alpha_pattern", "modules_to_save")}
    config |= {"peft_type": "LORA", "r": lora["rank"], "lora_alpha": lora["alpha"]}
    config |= {"use_rslora": lora["rslora"], "use_dora": lora["dora"]}
    tensors = TensorFiles([weights])
    with placed(checkpoint):
        return SavedAdapter(checkpoint, None, None, lora_settings(config, tensors.forms), tensors)
