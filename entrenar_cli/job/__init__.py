"""A recipe checked against its model and data, before the model is loaded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from engine.data.dataset import Dataset
from engine.data.encoding import Encoder, Question
from engine.data.labels import Labels, Problem
from engine.errors import InputError
from engine.formats.huggingface import ModelFiles
from engine.formats.peft import SavedAdapter
from engine.models.checkpoint import Checkpoint
from engine.models.config import DecoderConfig
from engine.models.loading import skeleton
from engine.passes.policies import Budget, Policy, parse_policy
from engine.train.matching import enough_new_tokens
from engine.train.objectives.base import Objective
from engine.train.schedule import Schedule
from engine.train.tuning import Tuning
from entrenar_cli import labelling
from entrenar_cli.job import adapter
from entrenar_cli.job.data import load_data
from entrenar_cli.job.objective import make_objective
from entrenar_cli.job.questions import ask
from entrenar_cli.job.tokenizer_setup import TokenizerSetup
from entrenar_cli.job.untrained import with_untrained_tokens
from entrenar_cli.recipe.loading import LoadedRecipe
from entrenar_cli.recipe.origins import Origins
from entrenar_cli.recipe.schema import CheckpointPolicy, Optimizer, Recipe, Training
from entrenar_cli.run.trackers import require_clients
from entrenar_cli.terminal import Terminal, counted
from entrenar_cli.users_code import load_policy

TOKENIZER_ENTRY_BYTES = 800  # with its merge rule, and what parsing it leaves behind
PYARROW_BYTES = 60 << 20


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # with the values that the model and the data decide filled in
    tuning: Tuning
    objective: Objective
    encoder: Encoder
    train: Dataset
    val: Dataset | None
    questions: Sequence[Question]  # of the validation rows: for exact match, or else a few
    schedule: Schedule
    policy: Policy | Budget | None  # None: auto
    origins: Origins
    has_read_weights: bool = False  # see `with_untrained_tokens`

    @property
    def files(self) -> ModelFiles:
        return self.tuning.start.base

    @property
    def config(self) -> DecoderConfig:
        return self.tuning.config

    @property
    def datasets(self) -> dict[str, Dataset]:
        return {"train": self.train} | ({"val": self.val} if self.val else {})

    @property
    def host_bytes(self) -> int:
        tokenizer = self.config.vocabulary * TOKENIZER_ENTRY_BYTES * self.encoder.has_tokenizer
        tokenizer *= 1 if self.recipe.lora else 2  # saving a model opens its tokenizer again
        files = [x.name for data in self.datasets.values() for y in data.sources for x in y.files]
        parquet = PYARROW_BYTES * any(name.lower().endswith(".parquet") for name in files)
        return tokenizer + parquet + sum(data.nbytes for data in self.datasets.values())

    @staticmethod
    def prepare(loaded: LoadedRecipe, terminal: Terminal) -> Job:
        recipe, origins = loaded.recipe.model_copy(deep=True), loaded.origins
        with origins.blaming("log"):
            require_clients(recipe.log)
        policy = _policy(recipe.checkpoint_policy)
        tuning, setup = _tuning(recipe, origins, terminal)
        files, data, context = tuning.start.base, recipe.data, tuning.start.config.context
        day = date.fromisoformat(data.date) if data.date else None
        encoder = Encoder(
            tuning.tokenizer, tuning.vocabulary, context, data.train_on, day, data.special_tokens
        )
        terminal.say(
            f"model  {files.name}" + (f" at {files.revision[:10]}" if files.revision else "")
        )
        train, val = load_data(recipe, encoder, origins, terminal)
        datasets = [train, val] if val else [train]
        tuning = replace(tuning, tokenizer=setup.to_save(recipe, datasets))
        with origins.blaming("task"):
            tuning = replace(tuning, labels=_labels(recipe, datasets, tuning.start, terminal))
        with origins.blaming("lora"):
            tuning.attach(skeleton(tuning.config))
        _check_exports(recipe, tuning, encoder, origins, terminal)
        used = set(train.token_ids.tolist())
        if unused := [x.content for x in tuning.tokenizer.added if x.id not in used]:
            count = counted(len(unused), "new token")
            terminal.warn(f"the training data never uses {count}, such as {unused[0]}")
        schedule = _schedule(recipe, len(train.examples), origins, terminal)
        recipe.optimizer.lr = schedule.peak
        objective = make_objective(
            recipe, tuning.config, datasets, encoder, schedule.steps, terminal
        )
        with origins.blaming(recipe.asks_exact_match or "data.val"):
            questions = ask(val, encoder, recipe) if val and not tuning.labels else []
        if recipe.asks_exact_match and "max_new_tokens" not in recipe.eval.model_fields_set:
            recipe.eval.max_new_tokens = enough_new_tokens(questions, encoder)
        job = Job(
            recipe, tuning, objective, encoder, train, val, questions, schedule, policy, origins
        )
        return job.with_untrained_tokens(terminal) if files.has_weights else job

    def with_untrained_tokens(self, terminal: Terminal) -> Job:
        """The job that also trains the tokens that the base never learnt. It reads the weights."""
        may_train, used = self.recipe.model.chat_setup == "auto", self.train.token_ids
        tuning = replace(self.tuning, start=self.tuning.start.settled())
        tuning = with_untrained_tokens(tuning, self.encoder, used, may_train, terminal)
        return replace(self, tuning=tuning, has_read_weights=True)

    def open_result(self, folder: Path) -> Checkpoint:
        """An adapter is put on this job's base, which may have moved since it was saved."""
        saved = SavedAdapter.find(ModelFiles.open(str(folder)))
        has_moved = saved and saved.base != self.files.name
        return Checkpoint.open(str(folder), self.files.name if has_moved else None)


def _tuning(recipe: Recipe, origins: Origins, terminal: Terminal) -> tuple[Tuning, TokenizerSetup]:
    model, section = recipe.model, recipe.lora
    earlier = adapter.earlier_adapter(section, origins) if section else None
    if earlier and earlier.base == model.path and "revision" not in model.model_fields_set:
        model.revision = earlier.revision or model.revision  # the branch may have moved since
    files = ModelFiles.open(model.path, model.revision).whole_model()
    if SavedAdapter.find(files):
        message = "model is an adapter: name its base model there, and it in lora.init_from"
        raise origins.error("model.path", message)
    start = replace(Checkpoint.whole(files.name, files), adapter=earlier)
    model.revision, config = files.revision or model.revision, start.base_config
    if config.saved_in_nf4 and section is False:
        raise origins.error("lora", "this model is saved in NF4, so it cannot be trained whole")
    model.quantize = "nf4" if config.saved_in_nf4 else model.quantize
    if earlier and earlier.trained_on_nf4 and model.quantize != "nf4":
        terminal.warn("lora.init_from was trained with model.quantize: nf4, and this is not")
    if section and recipe.task.has_head:
        adapter.leave_head_alone(section, origins)
    settings = adapter.settle(section, start, origins, terminal) if section else None
    setup = TokenizerSetup.of(recipe, start, origins)
    return Tuning(
        start, settings, setup.tokenizer, setup.new_tokens, model.quantize == "nf4"
    ), setup


def _labels(
    recipe: Recipe, datasets: Sequence[Dataset], start: Checkpoint, terminal: Terminal
) -> Labels | None:
    """Also fills in the task's keys that were left to the data."""
    task, train, inherited, labels = recipe.task, datasets[0], start.config.labels, None
    if task.name == "regress":
        labels = Labels.numbered(Problem.VALUE, 1)
    elif task.name == "classify":
        labels = labelling.chosen_labels(task.labels, task.multi_label, train, inherited)
        if not task.labels and (use := labelling.first_by_place(labels, datasets)):
            problem = (
                "this label is a number that names no class; task.labels would give their order"
            )
            raise InputError(problem, use.file, use.line)
        task.labels, task.multi_label = list(labels.names), labels.problem is Problem.SEVERAL
        terminal.say(f"labels {labelling.described(labels, train)}")
    for doubt in labelling.doubts(labels, train) if labels else ():
        terminal.warn(doubt)
    labelling.require_same_head(labels, inherited)
    return labels


def _check_exports(
    recipe: Recipe, tuning: Tuning, encoder: Encoder, origins: Origins, terminal: Terminal
) -> None:
    """So that no export is refused after the training."""
    if recipe.export and tuning.config.saved_in_nf4:
        advice = "train on its original with model.quantize: nf4, or use merge --base afterwards"
        raise origins.error("export", f"export cannot merge into a quantized model; {advice}")
    if any(export.type not in ("merged", "nf4") for export in recipe.export):
        from engine.quantize.gguf_chat import GgufChatMetadata  # other runs need not import gguf

        start = tuning.start
        encoder = replace(encoder, saved=tuning.tokenizer)
        for doubt in GgufChatMetadata(tuning.config, encoder, start.base.folder, start.name).doubts:
            terminal.warn(doubt)


def _policy(section: CheckpointPolicy) -> Policy | Budget | None:
    if section.custom:
        return load_policy(section.custom)
    return None if section.chosen == "auto" else parse_policy(section.as_written())


def _schedule(recipe: Recipe, rows: int, origins: Origins, terminal: Terminal) -> Schedule:
    training, optimizer = recipe.training, recipe.optimizer
    per_epoch = math.ceil(rows / training.batch_size) * recipe.task.num_iterations
    steps = training.max_steps or training.epochs * per_epoch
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
    if training.patience and math.ceil(steps / (training.eval_every or 1)) < 2:
        terminal.warn("training.patience has no effect, as the run evaluates only once")
    usual = recipe.task.kind.rates[not recipe.lora]
    peak = usual if optimizer.lr == "auto" else optimizer.lr
    return Schedule(optimizer.schedule, peak, steps, warmup)
