"""Reading and writing PEFT's LoRA adapter folders."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from engine.errors import InputError, placed
from engine.events import warn
from engine.formats.files import atomic_write, read_json, write_json
from engine.formats.huggingface import TOKENIZER_FILES, ModelFiles, is_vision
from engine.formats.peft_config import HEAD_MODULES, UNDERSTOOD, lora_config
from engine.formats.safetensors import TensorFiles, write_tensors
from engine.formats.tokenizer import TokenizerFolder
from engine.formats.weights import Counterpart, Translated, Weights
from engine.nn.lora import A_SUFFIX, EMBEDDING_A, MAGNITUDE, LoraConfig
from engine.patterns import first_full_match

CONFIG, WEIGHTS, CARD = "adapter_config.json", "adapter_model.safetensors", "README.md"
METADATA = "entrenar.json"  # PEFT warns of keys in its own file that it does not know
ADAPTER_FILES = (CONFIG, WEIGHTS, CARD, METADATA, *TOKENIZER_FILES)
PREFIX = "base_model.model."
TEXT_MODEL = "model.language_model."  # the prefix of a multimodal model's decoder
# The adapter's name, which PEFT's state dict has and its files usually lack.
ADAPTER_NAME = re.compile(r"(?<=magnitude_vector)\.default\.weight$|\.default(?=\.|$)")


@dataclass(frozen=True)
class SavedAdapter:
    """A LoRA adapter on disk: its base model's name, its settings and its tensors."""

    path: Path  # its folder, or its GGUF file
    base: str | None
    revision: str | None
    settings: LoraConfig
    tensors: Weights  # by parameter name; full embeddings and heads have the base model's names
    peft_config: Mapping[str, Any] | None = None  # the contents of adapter_config.json

    @staticmethod
    def find(files: ModelFiles) -> "SavedAdapter | None":
        """Open the adapter in an adapter's folder or a run's, or return None if there is none."""
        if (files.folder / CONFIG).exists():
            return _read(files.folder, files.fetch(WEIGHTS))
        if (files.folder / "adapter" / CONFIG).exists():
            return _read(files.folder / "adapter", files.fetch(f"adapter/{WEIGHTS}"))
        return None

    @property
    def trained_on_nf4(self) -> bool:
        return bool(self.notes.get("quantize") == "nf4")

    @property
    def base_fingerprint(self) -> Any:
        """The recorded fingerprint of the base model, if entrenar trained this adapter."""
        return self.notes.get("base_fingerprint")

    @property
    def notes(self) -> dict[str, Any]:
        return read_json(self.path / METADATA) if (self.path / METADATA).exists() else {}

    def selects(self, layer: str, is_linear: bool) -> bool:
        """Return whether PEFT's config targets a layer, whatever tensors the file holds."""
        config = self.peft_config or {}
        if not (targets := config.get("target_modules")):
            return layer in self.settings.targets
        try:
            if _matches(config.get("exclude_modules") or [], layer):
                return False
            if isinstance(targets, str) or layer in targets:
                return is_linear if targets == "all-linear" else _matches(targets, layer)
            only, numbers = config.get("layers_to_transform"), re.findall(r"\.(\d+)\.", layer)
            only = [only] if isinstance(only, int) else only
            return _matches(targets, layer) and (not only or any(int(x) in only for x in numbers))
        except TypeError as error:
            raise InputError(f"its target_modules cannot be read: {error}", self.path) from None


def _matches(modules: str | Collection[str], layer: str) -> bool:
    if isinstance(modules, str):
        return first_full_match((modules,), layer) is not None
    return any(f".{layer}".endswith(f".{name}") for name in modules)


def _read(folder: Path, weights: Path) -> SavedAdapter:
    config, file = read_json(folder / CONFIG), TensorFiles([weights])
    names = _map_keys(file, weights)
    with placed(folder / CONFIG):
        settings = lora_config(config, names)
    if not settings.targets:
        raise InputError("it holds no LoRA weights", weights)
    for key in config:
        if config[key] and key not in UNDERSTOOD:
            warn(f"{folder / CONFIG}: PEFT has no option {key}, so it is ignored")
    tensors = Translated({name: Counterpart(file, key) for name, key in names.items()})
    base = config.get("base_model_name_or_path")
    base, revision = str(base) if base else None, config.get("revision")
    return SavedAdapter(folder, base, revision, settings, tensors, config)


def _map_keys(file: TensorFiles, path: Path) -> dict[str, str]:
    """Map our tensor names to the file's keys, without PEFT's copies and unused vision LoRAs."""
    names: dict[str, str] = {}
    for key in file.infos:
        name = re.sub(r"(\.token_adapter)?\.base_layer", "", key.removeprefix(PREFIX))
        name = ADAPTER_NAME.sub("", name)
        name = re.sub(r"^language_model\.(model\.)?", lambda x: TEXT_MODEL * bool(x[1]), name)
        if is_vision(name):
            if not name.endswith((A_SUFFIX, MAGNITUDE)) and file.read(key).any():
                message = f"it changes the vision tower ({name}), which is not supported"
                raise InputError(message, path)
        elif ".modules_to_save." in name:  # the trained copy, for a state dict that has no other
            names.setdefault(name.replace(".modules_to_save.", "."), key)
        elif ".original_module." not in name:
            names[name] = key
    return names


class Base(NamedTuple):
    """The base model and task that an adapter is trained for, as its folder records them."""

    files: ModelFiles
    fingerprint: Mapping[str, str]
    tokenizer: TokenizerFolder
    quantize: str
    transposed: bool  # whether linear weights are stored as (in, out): PEFT's fan_in_fan_out
    resized_to: int | None  # the vocabulary size, if it was changed
    stop_ids: Sequence[int]
    task: str
    labels: Mapping[str, Any]  # of a classifier, as a model's config.json has them
    system: str | None  # the chat template's default system prompt


def write_adapter(folder: Path, settings: LoraConfig, tensors: Weights, base: Base) -> None:
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if base.labels else "CAUSAL_LM",
        "base_model_name_or_path": base.files.name,
        "revision": base.files.revision,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": list(settings.targets),
        "bias": _bias_mode(settings, tensors),
        "fan_in_fan_out": base.transposed,
        "use_rslora": settings.rslora,
        "use_dora": settings.dora,
        "modules_to_save": [*settings.saved, *HEAD_MODULES * bool(base.labels)] or None,
        "rank_pattern": settings.rank_pattern,
        "alpha_pattern": settings.alpha_pattern,
        "layers_to_transform": None,
        "layers_pattern": None,
        "inference_mode": True,
    }
    config |= {"trainable_token_indices": settings.token_rows} if settings.token_rows else {}

    def key(name: str) -> str:
        layer, _, kind = name.rpartition(".")
        if layer in settings.token_rows and kind == "weight":
            return f"{PREFIX}{layer}.token_adapter.base_layer.{kind}"
        is_wrapped = kind in ("weight", "bias") and _is_adapted(layer, tensors)
        return f"{PREFIX}{layer}.base_layer.{kind}" if is_wrapped else PREFIX + name

    with atomic_write(folder) as staged:
        staged.mkdir()
        write_json(staged / CONFIG, config)
        metadata = {"quantize": base.quantize, "base_fingerprint": base.fingerprint}
        write_json(staged / METADATA, {**metadata, **base.labels})
        renamed = Translated({key(x): Counterpart(tensors, x) for x in tensors.infos})
        write_tensors(staged / WEIGHTS, renamed)
        base.tokenizer.copy_to(staged)
        (staged / CARD).write_text(_model_card(settings, base), encoding="utf-8")


def _is_adapted(layer: str, tensors: Weights) -> bool:
    return any(layer + suffix in tensors.infos for suffix in (A_SUFFIX, EMBEDDING_A))


def _bias_mode(settings: LoraConfig, tensors: Weights) -> str:
    adapted = [_is_adapted(name.removesuffix(".bias"), tensors) for name in settings.biases]
    return "none" if not adapted else "lora_only" if all(adapted) else "all"


def _model_card(settings: LoraConfig, base: Base) -> str:
    files, revision = base.files, base.files.revision
    # A card is published, and a local folder's path is private.
    source = f"{files.name!r}, revision={revision!r}" if revision else repr(files.folder.name)
    source += f", subfolder={files.folder.name!r}" * bool(files.subfolder)
    # The Hub rejects a card whose base_model is not one of its ids.
    base_model = f"base_model: {json.dumps(files.name)}\n" if revision else ""
    resizing = f"base.resize_token_embeddings({base.resized_to})\n" if base.resized_to else ""
    stops = list(base.stop_ids)
    token_ids = f"base.generation_config.eos_token_id = {stops}\n" if stops else ""
    kind, pipeline, options = "AutoModelForCausalLM", "text-generation", ""
    if base.labels:
        kind, pipeline = "AutoModelForSequenceClassification", "text-classification"
        options = "".join(f", {key}={base.labels[key]!a}" for key in ("problem_type", "id2label"))
        token_ids = f"base.config.get_text_config().pad_token_id = {base.tokenizer.pad_id}\n"
    # Indented, so that Markdown takes all of it as text.
    lines = "".join(f"    {line}\n" for line in (base.system or "").splitlines())
    system = f"Its chat template has the system prompt of its training as the default:\n\n{lines}\n"
    return f"""\
---
{base_model}library_name: peft
pipeline_tag: {pipeline}
tags: [lora, {base.task}, entrenar]
---

# LoRA adapter

Fine-tuned with entrenar, with rank {settings.rank} and alpha {settings.alpha:g}.
`{CONFIG}` names the base model and the adapted layers.

{system if lines else ""}```python
from peft import PeftModel
from transformers import {kind}

base = {kind}.from_pretrained({source}{options}){"" if revision else "  # its folder"}
{resizing}{token_ids}model = PeftModel.from_pretrained(base, "path/to/this/folder")
```
"""
