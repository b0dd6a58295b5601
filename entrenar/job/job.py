"""A recipe checked against its model and data, before the model is loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from importlib.util import find_spec
from pathlib import Path

from engine.backends.protocol import Backend
from engine.data.dataset import Dataset
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.events import info, warn
from engine.formats.huggingface import ModelFiles
from engine.formats.peft import SavedAdapter
from engine.formats.sentence_transformers import SentenceConfig
from engine.graph import dtypes
from engine.models.config import ModelConfig
from engine.models.loading import meta_model
from engine.models.pretrained import PretrainedModel
from engine.passes.policies import Budget, Policy, parse_policy
from engine.quantize.nf4 import require_no_experts
from engine.train.model_setup import ModelSetup
from engine.train.objectives.base import ROW_RESULT_BYTES, Objective
from engine.train.optimizers import Schedule
from engine.train.scaler import LossScaler
from engine.train.trainer import EarlyStopping, TrainingArguments
from entrenar.data.labels import require_same_head
from entrenar.evaluation.evaluator import Evaluator
from entrenar.job import adapter
from entrenar.job.data import load_data
from entrenar.job.evaluators import OtherModel, held_out_evaluators, other_models
from entrenar.job.schedule import resolve_schedule, steps_per_epoch
from entrenar.job.tokenizer_setup import TokenizerSetup
from entrenar.job.untrained import with_untrained_tokens
from entrenar.recipe.loading import LoadedRecipe
from entrenar.recipe.origins import Origins
from entrenar.recipe.schema import CheckpointPolicy, Model, Recipe
from entrenar.tasks.base import Task, TaskInputs
from entrenar.text import counted
from entrenar.user_code import load_policy

TOKENIZER_ENTRY_BYTES = 800  # with its merge rule, and what parsing it leaves behind
PYARROW_BYTES = 60 << 20


@dataclass(frozen=True)
class Job:
    """A recipe resolved against its model and its data. Nothing changes it afterwards."""

    recipe: Recipe  # with the values that the model and the data decide filled in
    setup: ModelSetup
    objective: Objective
    tokenizer: ExampleTokenizer
    datasets: Mapping[str, Dataset]  # "train", and any "val" and "test"
    evaluators: Mapping[str, Evaluator]  # of the last two
    other_models: Mapping[str, OtherModel]  # that gates compare the result with
    schedule: Schedule
    policy: Policy | Budget | None  # None: auto
    origins: Origins
    has_read_weights: bool = False  # see `with_untrained_tokens`

    @property
    def files(self) -> ModelFiles:
        return self.setup.start.base

    @property
    def config(self) -> ModelConfig:
        return self.setup.config

    @property
    def train(self) -> Dataset:
        return self.datasets["train"]

    @property
    def val(self) -> Dataset | None:
        return self.datasets.get("val")

    @property
    def save_every(self) -> int | None:
        return self._steps(self.recipe.training.save_every)

    def _steps(self, interval: int | str | None) -> int | None:
        if isinstance(interval, str):
            return steps_per_epoch(self.recipe, len(self.train.examples))
        return interval

    @property
    def host_bytes(self) -> int:
        tokenizer = self.config.vocab_size * TOKENIZER_ENTRY_BYTES * self.tokenizer.has_tokenizer
        tokenizer *= 1 if self.recipe.lora else 2  # saving a model opens its tokenizer again
        files = [x.name for data in self.datasets.values() for y in data.sources for x in y.files]
        parquet = PYARROW_BYTES * any(name.lower().endswith(".parquet") for name in files)
        held_out = sum(len(x.dataset.examples) for x in self.evaluators.values())
        results = 3 * ROW_RESULT_BYTES * held_out  # of the baseline, the best and the latest
        return tokenizer + parquet + results + sum(data.nbytes for data in self.datasets.values())

    @property
    def training_arguments(self) -> TrainingArguments:
        training, precision = self.recipe.training, self.recipe.precision
        patience = training.patience
        growth = precision.growth_factor, precision.backoff_factor, precision.growth_interval
        return TrainingArguments(
            self.train.examples,
            self.val.examples if self.val else (),
            self.schedule,
            training.batch_size,
            training.seed,
            self.recipe.data.shuffle,
            LossScaler(precision.initial_scale, *growth, precision.dynamic),
            self._steps(training.eval_every),
            EarlyStopping(patience, self.recipe.best_metric) if patience else None,
        )

    @staticmethod
    def prepare(loaded: LoadedRecipe) -> Job:
        """Open a recipe's model, tokenize its data and check both, without loading weights."""
        recipe, origins = loaded.recipe.model_copy(deep=True), loaded.origins
        with origins.blaming("log"):
            _require_trackers(recipe.log)
        policy = _policy(recipe.checkpoint_policy)
        setup, tokenizers = _model_setup(recipe, origins)
        files, data = setup.start.base, recipe.data
        context = setup.start.config.max_position_embeddings
        day = date.fromisoformat(data.date) if data.date else None
        options = data.train_on, day, data.special_tokens, setup.sentence
        tokenizer = ExampleTokenizer(setup.tokenizer, setup.vocab_size, context, *options)
        info(f"model  {files.name}" + (f" at {files.revision[:10]}" if files.revision else ""))
        by_role = load_data(recipe, tokenizer, origins)
        train, datasets = by_role["train"], list(by_role.values())
        without_test = [dataset for role, dataset in by_role.items() if role != "test"]
        setup = replace(setup, tokenizer=tokenizers.to_save(recipe, without_test))
        if sentence := setup.sentence:
            length = max(sentence.max_seq_length or context, data.max_length)
            setup = replace(
                setup, sentence=replace(sentence, max_seq_length=length).within(context)
            )
        with origins.blaming("task"):
            labels = recipe.task.head_labels(datasets, setup.start.config.labels)
            require_same_head(labels, setup.start.config.labels)
            setup = replace(setup, labels=labels)
        with origins.blaming("model.add_tokens"):
            setup.require_room_for_tokens()
        with origins.blaming("lora"):
            setup.attach(meta_model(setup.config))
        _check_exports(recipe, setup, tokenizer, origins)
        used = set(train.token_ids.tolist())
        if unused := [x.content for x in setup.tokenizer.added if x.id not in used]:
            count = counted(len(unused), "new token")
            warn(f"the training data never uses {count}, such as {unused[0]}")
        schedule = resolve_schedule(recipe, setup, train, origins)
        inputs = TaskInputs(recipe, setup.config, datasets, tokenizer, schedule.steps)
        with origins.blaming("task"):
            objective = recipe.task.objective(inputs)
        evaluators = held_out_evaluators(inputs, by_role, objective, origins)
        others = other_models(inputs, evaluators, origins)
        job = Job(
            recipe,
            setup,
            objective,
            tokenizer,
            by_role,
            evaluators,
            others,
            schedule,
            policy,
            origins,
        )
        return job.with_untrained_tokens() if files.has_weights else job

    def dtype(self, backend: Backend) -> dtypes.DType:
        """Return the type that a back end computes this job in."""
        with self.origins.blaming("precision"):
            return backend.precision(self.recipe.precision.compute, self.config.overflows_fp16)

    def with_precision(self, backend: Backend) -> Job:
        """Return the job whose recipe names the type that `precision: auto` means here."""
        name = dtypes.NAMES[self.dtype(backend)]
        precision = self.recipe.precision.model_copy(update={"compute": name})
        return replace(self, recipe=self.recipe.model_copy(update={"precision": precision}))

    def with_untrained_tokens(self) -> Job:
        """Return the job that also trains tokens that the base never did. It reads weights."""
        may_train, used = self.recipe.model.chat_setup == "auto", self.train.token_ids
        setup = replace(self.setup, start=self.setup.start.resolved())
        setup.start.base.fetch_all(self.files.shards())  # their dtypes decide how they are stored
        if not setup.config.encoder:  # whose special tokens are in every text that it has read
            setup = with_untrained_tokens(setup, self.tokenizer, used, may_train)
        return replace(self, setup=setup, has_read_weights=True)

    def open_result(self, folder: Path) -> PretrainedModel:
        """Open a run's result. An adapter is put on this job's base, which may have moved."""
        saved = SavedAdapter.find(ModelFiles.open(str(folder)))
        has_moved = saved and saved.base != self.files.name
        return PretrainedModel.open(str(folder), self.files.name if has_moved else None)


def _model_setup(recipe: Recipe, origins: Origins) -> tuple[ModelSetup, TokenizerSetup]:
    model, section = recipe.model, recipe.lora
    earlier = adapter.initial_adapter(section, origins) if section else None
    if earlier and earlier.base == model.path and "revision" not in model.model_fields_set:
        model.revision = earlier.revision or model.revision  # the branch may have moved since
    files = ModelFiles.open(model.path, model.revision).whole_model()
    if SavedAdapter.find(files):
        message = "model is an adapter: name its base model there, and it in lora.init_from"
        raise origins.error("model.path", message)
    start = PretrainedModel.from_files(files.name, files).with_adapter(earlier)
    model.revision, config = files.revision or model.revision, start.base_config
    if config.saved_in_nf4 and section is False:
        raise origins.error("lora", "this model is saved in NF4, so it cannot be trained whole")
    if config.saved_in_nf4 and model.quantize == "int8":
        raise origins.error("model.quantize", "this model is saved in NF4; int8 needs its original")
    model.quantize = "nf4" if config.saved_in_nf4 else model.quantize
    if earlier and earlier.trained_on_nf4 and model.quantize != "nf4":
        warn("lora.init_from was trained with model.quantize: nf4, and this is not")
    if section and not recipe.task.has_lm_head:
        adapter.exclude_head(section, origins)
    settings = adapter.resolve_lora(section, start, origins) if section else None
    tokenizers = TokenizerSetup.of(recipe, start, origins)
    setup = ModelSetup(start, settings, tokenizers.tokenizer, tokenizers.new_tokens, model.quantize)
    with origins.blaming("task"):
        setup = replace(setup, sentence=sentence_config(recipe.task, start.config))
    if model.dropout is True and not any(config.dropout):
        raise origins.error("model.dropout", "model.dropout has no effect, as this model has none")
    dropout = not config.is_causal if model.dropout == "auto" else model.dropout
    coefficient = _router_aux_loss_coef(model, config, origins)
    return replace(setup, dropout=dropout, router_aux_loss_coef=coefficient), tokenizers


def _router_aux_loss_coef(model: Model, config: ModelConfig, origins: Origins) -> float:
    """Return the weight of the load balancing loss, and fill it in if the model has experts."""
    if model.router_aux_loss_coef == "auto":
        model.router_aux_loss_coef = config.router_aux_loss_coef if config.moe else "auto"
        return config.router_aux_loss_coef
    if model.router_aux_loss_coef and not config.moe:
        key = "model.router_aux_loss_coef"
        raise origins.error(key, f"{key} has no effect, as this model has no experts")
    return model.router_aux_loss_coef


def sentence_config(task: Task, start: ModelConfig) -> SentenceConfig | None:
    """Return how the result embeds, if it does. Only a model with an LM head can learn to write."""
    if task.has_lm_head and start.sentence:
        kind = "an embedding model" if start.is_causal else "an encoder"
        raise InputError(
            f"{kind} writes no text; it can be trained to classify, regress, reward or embed"
        )
    return task.sentence_config(start)


def _require_trackers(names: Sequence[str]) -> None:
    for name in names:
        if (found := find_spec(name)) is None or found.origin is None:  # or a mere folder
            raise InputError(f'{name} is not installed; in a clone, pip install ".[{name}]"')


def _check_exports(
    recipe: Recipe, setup: ModelSetup, tokenizer: ExampleTokenizer, origins: Origins
) -> None:
    """Refuse now any export that would be refused after the training."""
    if recipe.export and setup.config.saved_in_nf4:
        advice = "train on its original with model.quantize: nf4, or use merge ‹base› afterwards"
        raise origins.error("export", f"export cannot merge into a quantized model; {advice}")
    if any(export.type == "nf4" for export in recipe.export):
        with origins.blaming("export"):
            require_no_experts(setup.config)
    if any(export.type not in ("merged", "nf4") for export in recipe.export):
        from engine.quantize.gguf_metadata import gguf_metadata  # other runs need not import gguf

        start = setup.start
        tokenizer = replace(tokenizer, saved=setup.tokenizer)
        metadata = gguf_metadata(setup.config, tokenizer, start.base.folder, start.name)
        warn(*metadata.warnings)


def _policy(section: CheckpointPolicy) -> Policy | Budget | None:
    if section.custom:
        return load_policy(section.custom)
    return None if section.chosen == "auto" else parse_policy(section.as_written())
