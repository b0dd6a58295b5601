"""Reading and writing PEFT's LoRA adapter folders."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine.errors import InputError, placed
from engine.events import warn
from engine.formats.files import atomic_write, read_json, write_json
from engine.formats.huggingface import TOKENIZER_FILES, ModelFiles, in_other_tower
from engine.formats.model_card import Base, model_card
from engine.formats.peft_config import UNDERSTOOD, lora_config, names_in
from engine.formats.peft_parameters import (
    is_named,
    parameter_of,
    with_part,
    with_router_patterns,
    wrapper_of,
)
from engine.formats.safetensors import TensorFiles, write_tensors
from engine.formats.sentence_transformers import (
    PROJECTIONS,
    ModulesWriter,
    SentenceConfig,
    dense_weights,
    read_sentence_config,
    write_cross_encoder,
)
from engine.formats.weights import Counterpart, Translated, Weights, selected
from engine.nn.linear import HEAD_MODULES
from engine.nn.lora import A_SUFFIX, B_SUFFIX, EMBEDDING_A, MAGNITUDE, LoraConfig
from engine.patterns import first_full_match

CONFIG, WEIGHTS, CARD = "adapter_config.json", "adapter_model.safetensors", "README.md"
METADATA = "entrenar.json"  # PEFT warns of keys in its own file that it does not know
ADAPTER_FILES = (CONFIG, WEIGHTS, CARD, METADATA, *TOKENIZER_FILES)
PREFIX = "base_model.model."
# A decoder's prefix in a multimodal model, and in the class that loads only its text model.
TEXT_MODEL, DECODER = "model.language_model.", "model."
UNUSED_POOLER = "pooler."  # of BERT without a head, which all-linear targets and no vector passes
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
    prefixes: tuple[str, str] = ("", "")  # of the base model's layers: here, and in its config
    sentence: SentenceConfig | None = None  # if its folder has sentence-transformers' modules
    projections: Weights = field(default_factory=lambda: Translated({}))  # those modules' weights

    @staticmethod
    def find(files: ModelFiles) -> "SavedAdapter | None":
        """Open the adapter in an adapter's folder or a run's, or return None if there is none."""
        if (files.folder / CONFIG).exists():
            return _read(files)
        if (files.folder / "adapter" / CONFIG).exists():
            return _read(files.within("adapter"))
        return None

    def named_for(self, prefix: str) -> "SavedAdapter":
        """Return the adapter for a base whose layers have this prefix, whatever class it had."""
        others = (TEXT_MODEL, DECODER) if prefix in (TEXT_MODEL, DECODER) else (prefix,)
        found = (x for x in others if any(name.startswith(x) for name in self.tensors.infos))
        if (own := next(found, "" if self.embeds else prefix)) == prefix:
            return self
        settings, tensors = _renamed(self.settings, self.tensors, own, prefix)
        in_config = self.prefixes[1] if any(self.prefixes) else own
        return replace(self, settings=settings, tensors=tensors, prefixes=(prefix, in_config))

    @property
    def embeds(self) -> bool:
        """Whether it is an embedding model's, whose class has no head and so no prefix."""
        task_type = (self.peft_config or {}).get("task_type")
        return bool(self.sentence) or task_type == "FEATURE_EXTRACTION"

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
        layer = _reprefixed(layer, *self.prefixes)
        try:
            if parameter := parameter_of(layer):
                return is_named(parameter, config.get("target_parameters") or [])
            if _matches(config.get("exclude_modules") or [], layer):
                return False
            if isinstance(targets, str) or layer in targets:
                return is_linear if targets == "all-linear" else _matches(targets, layer)
            only, numbers = config.get("layers_to_transform"), re.findall(r"\.(\d+)\.", layer)
            only = [only] if isinstance(only, int) else only
            return _matches(targets, layer) and (not only or any(int(x) in only for x in numbers))
        except TypeError as error:
            raise InputError(f"its target_modules cannot be read: {error}", self.path) from None


def _reprefixed(name: str, old: str, new: str) -> str:
    return new + name.removeprefix(old) if name.startswith(old) else name


def _renamed(own: LoraConfig, tensors: Weights, old: str, new: str) -> tuple[LoraConfig, Weights]:
    """Return an adapter's settings and tensors with another prefix for the base model's layers."""

    def rename(name: str) -> str:
        is_path = any(f"{weight}.".startswith(f"{name}.") for weight in tensors.infos)
        return _reprefixed(name, old, new) if is_path else name  # or it is only the end of one

    patterns = {re.escape(rename(x)): x for x in own.targets}
    settings = replace(
        own,
        targets=tuple(map(rename, own.targets)),
        rank_pattern={key: own.rank_of(x) for key, x in patterns.items() if own.rank_pattern},
        alpha_pattern={key: own.alpha_of(x) for key, x in patterns.items() if own.alpha_pattern},
        saved=tuple(map(rename, own.saved)),
        token_rows={rename(table): ids for table, ids in own.token_rows.items()},
        biases=tuple(map(rename, own.biases)),
    )
    renamed = {_reprefixed(name, old, new): Counterpart(tensors, name) for name in tensors.infos}
    return settings, Translated(renamed)


def _matches(modules: str | Collection[str], layer: str) -> bool:
    if isinstance(modules, str):
        return first_full_match((modules,), layer) is not None
    return is_named(layer, modules)


def _read(files: ModelFiles) -> SavedAdapter:
    folder, weights = files.folder, files.fetch(WEIGHTS)
    config, file = read_json(folder / CONFIG), TensorFiles([weights])
    with placed(folder / CONFIG):
        names = _map_keys(file, weights, names_in(config, "target_parameters"))
        settings = with_router_patterns(lora_config(config, names), ".weight", "")
    if not settings.targets:
        raise InputError("it holds no LoRA weights", weights)
    for key in config:
        if config[key] and key not in UNDERSTOOD:
            warn(f"{folder / CONFIG}: PEFT has no option {key}, so it is ignored")
    tensors = Translated({name: Counterpart(file, key) for name, key in names.items()})
    base = config.get("base_model_name_or_path")
    base, revision = str(base) if base else None, config.get("revision")
    adapter = SavedAdapter(folder, base, revision, settings, tensors, config)
    if (original := adapter.notes.get("base")) and base == adapter.notes.get("labelled_base"):
        adapter = replace(adapter, base=str(original), revision=adapter.notes.get("revision"))
    sentence = read_sentence_config(files)
    return replace(adapter, sentence=sentence, projections=dense_weights(files, sentence))


def _map_keys(file: TensorFiles, path: Path, parameters: Collection[str]) -> dict[str, str]:
    """Map our tensor names to the file's keys, without PEFT's copies and unused towers' LoRAs."""
    names: dict[str, str] = {}
    for key in file.infos:
        name = with_part(key.removeprefix(PREFIX), parameters)
        name = re.sub(r"(\.token_adapter)?\.base_layer", "", name)
        name = ADAPTER_NAME.sub("", name)
        name = re.sub(r"^language_model\.(model\.)?", lambda x: TEXT_MODEL * bool(x[1]), name)
        if in_other_tower(name):
            if not name.endswith((A_SUFFIX, MAGNITUDE)) and file.read(key).any():
                message = f"it changes a vision or audio tower ({name}), which is not supported"
                raise InputError(message, path)
        elif ".modules_to_save." in name:  # the trained copy, for a state dict that has no other
            names.setdefault(name.replace(".modules_to_save.", "."), key)
        elif ".original_module." not in name and not name.startswith(UNUSED_POOLER):
            names[name] = key
    return names


def write_adapter(
    folder: Path, settings: LoraConfig, tensors: Weights, base: Base, labelled_base: Path | None
) -> None:
    """Write an adapter's folder. Its config names any `labelled_base` in place of the base."""
    modules = selected(tensors, (x for x in tensors.infos if x.startswith(PROJECTIONS)))
    tensors = selected(tensors, (x for x in tensors.infos if x not in modules.infos))
    if base.sentence:
        settings, tensors = _renamed(settings, tensors, base.prefix, "")
    heads = [x for x in HEAD_MODULES if x != "pre_classifier" or f"{x}.weight" in tensors.infos]
    parameters = list(filter(None, map(parameter_of, settings.targets)))
    settings = with_router_patterns(settings, "", ".weight")
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": base.task_type,
        "base_model_name_or_path": str(labelled_base or base.files.name),
        "revision": None if labelled_base else base.files.revision,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": 0.0 if parameters else settings.dropout,  # or PEFT would not load it
        "target_modules": [x for x in settings.targets if not parameter_of(x)],
        "bias": _bias_mode(settings, tensors),
        "fan_in_fan_out": base.transposed,
        "use_rslora": settings.rslora,
        "use_dora": settings.dora,
        "modules_to_save": [*settings.saved, *heads * bool(base.labels)] or None,
        "rank_pattern": settings.rank_pattern,
        "alpha_pattern": settings.alpha_pattern,
        "layers_to_transform": None,
        "layers_pattern": None,
        "inference_mode": True,
    }
    config |= {"trainable_token_indices": settings.token_rows} if settings.token_rows else {}
    config |= {"target_parameters": parameters} if parameters else {}

    def key(name: str) -> str:
        layer, _, kind = name.rpartition(".")
        if layer in settings.token_rows and kind == "weight":
            return f"{PREFIX}{layer}.token_adapter.base_layer.{kind}"
        if name.endswith((A_SUFFIX, B_SUFFIX)):
            layer, _, factor = layer.rpartition(".")
            return f"{PREFIX}{wrapper_of(layer, settings.targets)}.{factor}.{kind}"
        is_wrapped = kind in ("weight", "bias") and _is_adapted(layer, tensors)
        return f"{PREFIX}{layer}.base_layer.{kind}" if is_wrapped else PREFIX + name

    with atomic_write(folder) as staged:
        staged.mkdir()
        write_json(staged / CONFIG, config)
        metadata: dict[str, Any] = {"quantize": base.quantize, "base_fingerprint": base.fingerprint}
        if labelled_base:
            metadata |= {"base": base.files.name, "revision": base.files.revision}
            metadata |= {"labelled_base": str(labelled_base)}
        write_json(staged / METADATA, {**metadata, **base.labels})
        renamed = Translated({key(x): Counterpart(tensors, x) for x in tensors.infos})
        write_tensors(staged / WEIGHTS, renamed)
        if base.sentence:
            writer = ModulesWriter(staged, base.sentence, base.hidden_size, modules.infos)
            for name in modules.infos:
                writer.write(name, modules.chunks(name))
        elif base.labels:
            write_cross_encoder(staged)
        base.tokenizer.copy_to(staged)
        (staged / CARD).write_text(model_card(settings, base), encoding="utf-8")


def _is_adapted(layer: str, tensors: Weights) -> bool:
    return any(layer + suffix in tensors.infos for suffix in (A_SUFFIX, EMBEDDING_A))


def _bias_mode(settings: LoraConfig, tensors: Weights) -> str:
    adapted = [_is_adapted(name.removesuffix(".bias"), tensors) for name in settings.biases]
    return "none" if not adapted else "lora_only" if all(adapted) else "all"
