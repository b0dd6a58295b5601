"""A recipe's `lora` section, checked against the model."""

from dataclasses import replace
from pathlib import Path

from engine.errors import InputError, placed, suggestion
from engine.events import warn
from engine.formats.files import read_json
from engine.formats.huggingface import ModelFiles
from engine.formats.peft import SavedAdapter
from engine.formats.peft_config import lora_config
from engine.formats.safetensors import TensorFiles
from engine.models.loading import meta_model
from engine.models.pretrained import PretrainedModel
from engine.nn import adapters
from engine.nn.embedding import Embedding, table_layers
from engine.nn.layer import Layer
from engine.nn.linear import HEAD_MODULES
from engine.nn.lora import LoraConfig, first_ending
from engine.train.checkpoints import STATE
from entrenar.job.experts import with_expert_rank, with_expert_targets
from entrenar.recipe.origins import Origins
from entrenar.recipe.schema import LastLayers, Lora

PATTERN_KEYS = ("rank_pattern", "alpha_pattern")
# The keys that decide an adapter's shape, with their fields of LoraConfig.
STRUCTURAL_KEYS = {key: key for key in ("rank", "alpha", "rslora", "dora", *PATTERN_KEYS)}
STRUCTURAL_KEYS |= {"target_modules": "targets", "modules_to_save": "saved"}


def initial_adapter(section: Lora, origins: Origins) -> SavedAdapter | None:
    if section.init_from is None:
        return None
    files = ModelFiles.open(section.init_from)
    if adapter := SavedAdapter.find(files) or _adapter_of_format_1(files.folder):
        return adapter
    if (files.folder / "last-good").exists():
        raise origins.error("lora.init_from", "that run diverged; name its last-good folder")
    message = "lora.init_from is neither a PEFT adapter nor a run or checkpoint with one"
    raise origins.error("lora.init_from", message)


def _adapter_of_format_1(checkpoint: Path) -> SavedAdapter | None:
    """Open the adapter in a checkpoint of format 1, which has its weights but no PEFT folder."""
    if not (weights := checkpoint / "weights.safetensors").exists():
        return None
    if not (lora := read_json(checkpoint / STATE)["identity"]["recipe"]["lora"]):
        return None
    config = {key: lora[key] for key in (*PATTERN_KEYS, "modules_to_save")}
    config |= {"peft_type": "LORA", "r": lora["rank"], "lora_alpha": lora["alpha"]}
    config |= {"use_rslora": lora["rslora"], "use_dora": lora["dora"]}
    tensors = TensorFiles([weights])
    with placed(checkpoint):
        return SavedAdapter(checkpoint, None, None, lora_config(config, tensors.infos), tensors)


def exclude_head(section: Lora, origins: Origins) -> None:
    """Check the section for a task with a score head, which is trained whether named or not."""
    section.modules_to_save[:] = [x for x in section.modules_to_save if x not in HEAD_MODULES]
    for key in ("modules_to_save", "target_modules"):
        if "lm_head" in getattr(section, key):
            raise origins.error(f"lora.{key}", f"lora.{key}: this task's model has no lm_head")


def resolve_lora(section: Lora, start: PretrainedModel, origins: Origins) -> LoraConfig:
    """Return the section's config, and fill in what it left to the model or to `init_from`."""
    model = meta_model(start.config)
    settings = _requested_config(section, model, start.config.num_layers, origins)
    if earlier := start.adapter:
        _require_agreement(section, settings, earlier.settings, model, origins)
        saved = tuple(x for x in earlier.settings.saved if _names_weights(model, x))
        targets = adapters.shortest_names(model, earlier.settings.targets)
        settings = replace(earlier.settings, targets=targets, saved=saved, dropout=section.dropout)
        if earlier.base and earlier.base != start.base.name:
            warn(f"lora.init_from was trained on {earlier.base}, not {start.base.name}")
        elif not start.base.revision and (change := start.change_of_base()):
            advice = "name the original as the model, or this one under another path"
            raise origins.error("lora.init_from", f"lora.init_from: {change}; {advice}")
    else:
        _require_effect(settings, model, origins)
        if "rank" not in section.model_fields_set:
            settings = with_expert_rank(settings, model, start.config)
    for key, name in STRUCTURAL_KEYS.items():
        value = getattr(settings, name)
        if earlier or key in ("alpha", *PATTERN_KEYS):
            setattr(section, key, list(value) if isinstance(value, tuple) else value)
    return settings


def _requested_config(section: Lora, model: Layer, depth: int, origins: Origins) -> LoraConfig:
    targets = adapters.all_linear(model)
    if is_named := isinstance(named := section.target_modules, list):
        targets = tuple(x for name in named for x in (targets if name == "all-linear" else [name]))
    with origins.blaming("lora.target_modules"):
        targets = with_expert_targets(targets, model) if is_named else targets
        targets = tuple(x for target in targets for x in adapters.expand_pattern(model, target))
        paths = adapters.targeted(model, targets)
    if section.layers:
        with origins.blaming("lora.layers"):
            targets = adapters.shortest_names(model, _within(section.layers, paths, depth))
    for name in section.modules_to_save:
        if not _names_weights(model, name):
            modules = [x.rpartition(".")[0] for x in adapters.weight_names(model)]
            problem = f"the model has no '{name}'; {suggestion(name, adapters.last_names(modules))}"
            raise origins.error("lora.modules_to_save", f"lora.modules_to_save: {problem}")
    return LoraConfig(
        section.rank,
        section.alpha or 2 * section.rank,
        targets,
        section.rslora,
        section.dropout,
        section.dora,
        section.rank_pattern,
        section.alpha_pattern,
        tuple(section.modules_to_save),
    )


def _within(layers: list[int] | LastLayers, paths: set[str], depth: int) -> list[str]:
    """Return the paths that lie in those layers, or in no layer, as the embeddings do."""
    numbers = layers if isinstance(layers, list) else range(depth)[-layers.last :]
    if max(numbers) >= depth:
        raise InputError(f"the model's layers are 0 to {depth - 1}")
    number_of = {
        x: next(map(int, filter(str.isdecimal, x.split("."))), None) for x in sorted(paths)
    }
    if not set(numbers) & set(number_of.values()):
        raise InputError("none of lora.target_modules is in those layers")
    return [path for path, number in number_of.items() if number is None or number in numbers]


def _names_weights(model: Layer, module: str) -> bool:
    return any(adapters.lies_within(name, module) for name in adapters.weight_names(model))


def _require_effect(settings: LoraConfig, model: Layer, origins: Origins) -> None:
    if not (layers := adapters.adapted_layers(model, settings)):
        problem = "leaves no layer to adapt; to train them all, set lora: false"
        raise origins.error("lora.modules_to_save", f"lora.modules_to_save {problem}")
    embeddings = {path for path, x in table_layers(model).items() if isinstance(x, Embedding)}
    if settings.dropout and layers <= embeddings:
        raise origins.error("lora.dropout", "lora.dropout has no effect on embeddings alone")
    for key in PATTERN_KEYS:
        unmatched = layers
        for pattern in getattr(settings, key):
            with origins.blaming(f"lora.{key}"):
                matched = {x for x in unmatched if first_ending([pattern], x) is not None}
            if not matched:
                message = f"lora.{key}: '{pattern}' matches the end of no adapted layer's path"
                besides = " that an earlier pattern does not" * (unmatched != layers)
                raise origins.error(f"lora.{key}", f"{message}{besides}, such as {min(layers)}")
            unmatched = unmatched - matched


def _require_agreement(
    section: Lora, asked: LoraConfig, earlier: LoraConfig, model: Layer, origins: Origins
) -> None:
    def effect_of(settings: LoraConfig, name: str) -> object:
        if name == "targets":
            return adapters.adapted_layers(model, replace(settings, saved=earlier.saved))
        if name == "saved":
            return adapters.saved_weights(model, settings)
        return getattr(settings, name)

    for key, name in STRUCTURAL_KEYS.items():
        is_set = key in section.model_fields_set and getattr(section, key) is not None
        is_set |= name == "targets" and bool(section.layers)
        if is_set and effect_of(asked, name) != effect_of(earlier, name):
            theirs = getattr(earlier, name)
            if name == "targets":
                theirs = ", ".join(adapters.shortest_names(model, theirs))
            message = f"lora.{key} differs from that of lora.init_from ({theirs}); leave it out"
            raise origins.error(f"lora.{key}", message)
