"""PEFT's LoRA adapter folders."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.formats.files import read_json, write_json, written_aside
from engine.formats.huggingface import TOKENIZER_FILES, ModelFiles
from engine.formats.safetensors import TensorFiles, write_tensors
from engine.formats.tokenizer import TokenizerFolder
from engine.formats.weights import Weights, check_shapes
from engine.graph.dtypes import HostArray
from engine.nn.lora import A_SUFFIX, LoraSettings
from engine.nn.module import Slot

CONFIG, WEIGHTS, CARD = "adapter_config.json", "adapter_model.safetensors", "README.md"
NOTES = "entrenar.json"  # PEFT warns of keys in its own file that it does not know
ADAPTER_FILES = (CONFIG, WEIGHTS, CARD, NOTES, *TOKENIZER_FILES)
PREFIX = "base_model.model."

# Keys that are read, or whose value cannot change what a trained adapter computes. The layers
# that `target_modules` and its kin select are known from the weights' names. Any other key that
# is set is a feature of PEFT's that would be silently lost.
UNDERSTOOD = {
    *("peft_type", "task_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"),
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
ACCEPTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    # The other ways to start alter the base model.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", None),
}


@dataclass(frozen=True)
class SavedAdapter:
    path: Path  # its folder, or its GGUF file
    base: str | None
    revision: str | None
    settings: LoraSettings
    tensors: Weights  # by their names in PEFT's file

    @staticmethod
    def find(files: ModelFiles) -> SavedAdapter | None:
        """The adapter that `files` are, or that they hold as a run."""
        if (files.folder / CONFIG).exists():
            return _read(files.folder, files.fetch(WEIGHTS))
        if (files.folder / "adapter" / CONFIG).exists():
            return _read(files.folder / "adapter", files.fetch(f"adapter/{WEIGHTS}"))
        return None

    @property
    def trained_on_nf4(self) -> bool:
        notes = self.path / NOTES
        return notes.exists() and read_json(notes).get("quantize") == "nf4"

    def values(self, slots: Mapping[str, Slot]) -> dict[str, HostArray]:
        """The weights in float32, provided that they are exactly those of `slots`."""
        expected = {PREFIX + name: slot.shape for name, slot in slots.items()}
        check_shapes(self.tensors.shapes, expected, self.path)
        return {name: self.tensors.read(PREFIX + name).astype(np.float32) for name in slots}


def _read(folder: Path, weights: Path) -> SavedAdapter:
    path = folder / CONFIG
    config = read_json(path)
    for key, value in ({"peft_type": None} | config).items():
        if value not in ACCEPTED.get(key, (value,)) or (value and key not in UNDERSTOOD):
            raise InputError(
                f"the adapter option {key}: {json.dumps(value)} is not supported", path
            )
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    if (
        type(rank) is not int
        or rank < 1
        or type(alpha) not in (int, float)
        or not math.isfinite(alpha)
    ):
        raise InputError("r and lora_alpha must be positive numbers", path)
    tensors = TensorFiles([weights])
    names = [name.removeprefix(PREFIX) for name in tensors.forms]
    targets = tuple(name.removesuffix(A_SUFFIX) for name in names if name.endswith(A_SUFFIX))
    if not targets:
        raise InputError("it holds no LoRA weights of linear layers", weights)
    settings = LoraSettings(rank, alpha, targets, bool(config.get("use_rslora")))
    base = config.get("base_model_name_or_path")
    return SavedAdapter(
        folder, str(base) if base else None, config.get("revision"), settings, tensors
    )


def write_adapter(
    folder: Path,
    settings: LoraSettings,
    values: Mapping[str, HostArray],
    base: ModelFiles,
    quantize: str,
) -> None:
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": list(settings.targets),
        "bias": "none",
        "fan_in_fan_out": False,
        "use_rslora": settings.rslora,
        "use_dora": False,
        "modules_to_save": None,
        "rank_pattern": {},
        "alpha_pattern": {},
        "layers_to_transform": None,
        "layers_pattern": None,
        "inference_mode": True,
    }
    with written_aside(folder) as draft:
        draft.mkdir()
        write_json(draft / CONFIG, config)
        write_json(draft / NOTES, {"quantize": quantize})
        write_tensors(draft / WEIGHTS, {PREFIX + name: x for name, x in values.items()})
        TokenizerFolder(base.folder, base.folder).copy_to(draft)
        (draft / CARD).write_text(_model_card(settings, base), encoding="utf-8")


def _model_card(settings: LoraSettings, base: ModelFiles) -> str:
    # The Hub rejects a card whose base_model is not one of its ids.
    base_model = f"base_model: {json.dumps(base.name)}\n" if base.revision else ""
    return f"""\
---
{base_model}library_name: peft
pipeline_tag: text-generation
tags: [lora, sft, entrenar]
---

# LoRA adapter

Fine-tuned with entrenar, with rank {settings.rank} and alpha {settings.alpha:g}.
`{CONFIG}` names the base model and the adapted layers.

```python
from peft import AutoPeftModelForCausalLM

model = AutoPeftModelForCausalLM.from_pretrained("path/to/this/folder")
```
"""
