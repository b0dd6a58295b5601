"""A recipe checked against its model and data: all that can be known without weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

from engine.data.dataset import Dataset, LengthLimit
from engine.data.encoding import Encoder
from engine.errors import InputError
from engine.formats.huggingface import ModelFiles
from engine.formats.peft import SavedAdapter
from engine.formats.tokenizer import TokenizerFolder
from engine.graph import dtypes
from engine.models.checkpoint import Checkpoint
from engine.models.config import DecoderConfig
from engine.models.decoder import LanguageModel
from engine.models.loading import attach_saved, checked_weights, in_nf4, read_config
from engine.nn import lora
from engine.nn.lora import LoraSettings
from engine.passes.policies import Budget, Policy, parse_policy
from engine.train.schedule import Schedule
from entrenar_cli.custom_policy import load_policy
from entrenar_cli.recipe.loading import LoadedRecipe, Origins
from entrenar_cli.recipe.schema import CheckpointPolicy, Lora, Optimizer, Recipe, Training
from entrenar_cli.terminal import Terminal, counted

LORA_LR = 2e-4


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with the values that the model and the data decide filled in
    files: ModelFiles
    config: DecoderConfig
    encoder: Encoder
    lora: LoraSettings
    start: SavedAdapter | None
    train: Dataset
    val: Dataset | None
    schedule: Schedule
    policy: Policy | Budget | None  # None: auto
    origins: Origins

    @property
    def host_bytes(self) -> int:
        return self.encoder.nbytes + self.train.nbytes + (self.val.nbytes if self.val else 0)

    def warn_of_wrong_weights(self, terminal: Terminal) -> None:
        if self.files.revision is None:  # on the Hub, they would have to be downloaded
            try:
                checked_weights(LanguageModel(self.config, dtypes.float32), self.files)
            except InputError as error:
                terminal.warn(f"training would refuse this model's weights: {error}")

    @staticmethod
    def prepare(loaded: LoadedRecipe, terminal: Terminal) -> Job:
        recipe, origins = loaded.recipe.model_copy(deep=True), loaded.origins
        files = ModelFiles.open(recipe.model.path, recipe.model.revision).whole_model()
        if SavedAdapter.find(files):
            message = "model is an adapter: name its base model there, and it in lora.init_from"
            raise origins.error("model.path", message)
        policy, config = _policy(recipe.checkpoint_policy), read_config(files)
        if config.saved_in_nf4 or recipe.model.quantize == "nf4":
            config, recipe.model.quantize = in_nf4(config), "nf4"
        recipe.model.revision = files.revision or recipe.model.revision
        settings, start = _adapter(recipe.lora, config, origins)
        recipe.lora.rank, recipe.lora.alpha = settings.rank, settings.alpha
        recipe.lora.rslora = settings.rslora
        if start:
            recipe.lora.target_modules = list(settings.targets)
            if start.trained_on_nf4 and not config.nf4_group:
                terminal.warn(
                    "lora.init_from was trained with model.quantize: nf4, and this is not"
                )
            if start.base and start.base != files.name:
                terminal.warn(f"lora.init_from was trained on {start.base}, not {files.name}")

        data = recipe.data
        if data.max_length > config.context and "max_length" in data.model_fields_set:
            message = (
                f"data.max_length is more than the model's context of {config.context:,} tokens"
            )
            raise origins.error("data.max_length", message)
        data.max_length = min(data.max_length, config.context)
        limit = LengthLimit(
            data.max_length, data.overlong, "see data.max_length and data.overlong", data.max_length
        )
        encoder = Encoder(
            TokenizerFolder(files.folder, files.folder), config.vocabulary, config.context
        )
        terminal.say(
            f"model  {files.name}" + (f" at {files.revision[:10]}" if files.revision else "")
        )
        _check_exports(recipe, Checkpoint(files.name, files, config, None), origins, terminal)
        train = _dataset("train", data.train, encoder, limit, terminal)
        val = _dataset("val", data.val, encoder, limit, terminal) if data.val else None
        for doubt, messages in (+encoder.doubts).items():
            terminal.warn(doubt.format(counted(messages, "message")))
        schedule = _schedule(recipe, len(train.examples), origins, terminal)
        recipe.optimizer.lr = schedule.peak
        return Job(
            recipe, files, config, encoder, settings, start, train, val, schedule, policy, origins
        )


def _check_exports(recipe: Recipe, model: Checkpoint, origins: Origins, terminal: Terminal) -> None:
    """So that no export is refused after the training."""
    if recipe.export and model.config.saved_in_nf4:
        advice = "train on its original with model.quantize: nf4, or use merge --base afterwards"
        raise origins.error("export", f"export cannot merge into a quantized model; {advice}")
    if any(export.type not in ("merged", "nf4") for export in recipe.export):
        from engine.quantize.gguf import Speech  # other runs need not import gguf

        for doubt in Speech(model).doubts:
            terminal.warn(doubt)


def _policy(section: CheckpointPolicy) -> Policy | Budget | None:
    if section.custom:
        return load_policy(section.custom)
    return None if section.chosen == "auto" else parse_policy(section.as_written())


def _adapter(
    section: Lora, config: DecoderConfig, origins: Origins
) -> tuple[LoraSettings, SavedAdapter | None]:
    model = LanguageModel(config, dtypes.float32)
    targets = (
        tuple(section.target_modules)
        if isinstance(section.target_modules, list)
        else lora.linear_names(model)
    )
    with origins.blaming("lora.target_modules"):
        layers = lora.targeted(model, targets)
    if section.init_from is None:
        alpha = section.alpha or 2 * section.rank
        return LoraSettings(section.rank, alpha, targets, section.rslora, section.dropout), None

    files = ModelFiles.open(section.init_from)
    if (start := SavedAdapter.find(files)) is None:
        if (files.folder / "last-good").exists():
            raise origins.error("lora.init_from", "that run diverged; name its last-good folder")
        raise origins.error(
            "lora.init_from", "lora.init_from is neither a PEFT adapter nor a run with one"
        )
    attach_saved(model, start)
    saved = start.settings
    targets = lora.shortest_names(model, saved.targets)
    for key, agrees, theirs in (
        ("rank", section.rank == saved.rank, saved.rank),
        ("alpha", section.alpha in (None, saved.alpha), saved.alpha),
        ("rslora", section.rslora == saved.rslora, saved.rslora),
        ("target_modules", layers == set(saved.targets), ", ".join(targets)),
    ):
        if key in section.model_fields_set and not agrees:
            message = f"lora.{key} differs from that of lora.init_from ({theirs}); leave it out"
            raise origins.error(f"lora.{key}", message)
    return LoraSettings(saved.rank, saved.alpha, targets, saved.rslora, section.dropout), start


def _dataset(
    role: str, path: str, encoder: Encoder, limit: LengthLimit, terminal: Terminal
) -> Dataset:
    dataset = Dataset.load(Path(path), encoder, limit)
    terminal.say(
        f"{role:<6} {counted(len(dataset.examples), 'row')} ({', '.join(dataset.shapes)}), "
        f"{dataset.tokens:,} tokens, {dataset.trained_tokens / dataset.tokens:.0%} of them trained"
    )
    for verb, rows in (("dropped", dataset.dropped), ("truncated", dataset.truncated)):
        if rows:
            terminal.warn(
                f"{verb} {counted(rows, 'row')} of {dataset.path.name} "
                f"longer than {limit.tokens:,} tokens"
            )
    return dataset


def _schedule(recipe: Recipe, rows: int, origins: Origins, terminal: Terminal) -> Schedule:
    training, optimizer = recipe.training, recipe.optimizer
    steps = training.max_steps or training.epochs * math.ceil(rows / training.batch_size)
    # A warm-up's first step has a rate of zero, so a run of one step cannot have one.
    warmup = optimizer.warmup_steps
    if warmup is None:
        warmup = min(math.ceil(optimizer.warmup_ratio * steps), steps - 1)
    elif warmup and steps == 1:
        raise origins.error(
            "optimizer.warmup_steps", "a run of one step learns nothing with a warm-up"
        )
    if warmup >= steps:
        terminal.warn("the run ends within its warm-up, before it reaches optimizer.lr")
    if training.max_steps and training.epochs != Training().epochs:
        terminal.warn("training.epochs has no effect, as training.max_steps is set")
    if optimizer.warmup_steps is not None and optimizer.warmup_ratio != Optimizer().warmup_ratio:
        terminal.warn("optimizer.warmup_ratio has no effect, as optimizer.warmup_steps is set")
    peak = LORA_LR if optimizer.lr == "auto" else optimizer.lr
    return Schedule(optimizer.schedule, peak, steps, warmup)
