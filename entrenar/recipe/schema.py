"""The keys of a recipe, with their types and defaults."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, Tag, model_serializer, model_validator

from engine.data.formats.prompt_template import parse_template
from engine.data.formats.row_formats import FIELDS, FORMATS
from engine.data.slices import parse_split
from engine.data.sources import matching_paths
from engine.formats.huggingface import CANDIDATE
from engine.formats.text import checked_encoding
from engine.passes.policies import NAMED_POLICIES
from engine.units import parse_bytes, parse_seconds
from entrenar.choices import FileType
from entrenar.metrics import BUILT_IN_METRICS, SAME_ANSWERS
from entrenar.recipe.evaluation import BASELINE, Bounds, Eval, split_gate
from entrenar.recipe.sections import (
    ANY_CASE,
    FUNCTION,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Section,
    Text,
    Whole,
    checked_by,
    expecting,
    one_of,
    short_for,
)
from entrenar.tasks import TASKS, parse_task
from entrenar.tasks.base import Task
from entrenar.tasks.sft import SftTask


class Model(Section):
    path: Text
    revision: Text = "main"
    quantize: Literal["none", "nf4", "int8"] = "none"
    dropout: Annotated[Literal["auto"] | bool, expecting("auto, true or false")] = "auto"
    router_aux_loss_coef: Annotated[
        NonNegative | Literal["auto"], expecting("auto or a number, at least 0")
    ] = "auto"
    add_tokens: list[Text] = Field(default_factory=list)
    chat_setup: Literal["auto", "none"] = "auto"


def _form(value: Any) -> str:
    """Return the tag of the form that a key's value has. Errors leave it out of the key's name."""
    if isinstance(value, list | bool | float | int):
        return {list: "<list>", bool: "<switch>"}.get(type(value), "<number>")
    return "<null>" if value is None else "<section>"


def _columns(columns: dict[str, str | None]) -> dict[str, str | None]:
    if any(theirs and ours not in FIELDS for ours, theirs in columns.items()):
        mapped = f"one of our names ({', '.join(FIELDS)}) with the file's after it"
        raise ValueError(f"should have {mapped}, or a field to ignore with null after it")
    return columns


def _format(name: str) -> str:
    if name not in FORMATS:
        formats = ", ".join(FORMATS)
        raise ValueError(f"should be a data set format ({formats}); a file's type is in its name")
    return name


def _day(text: str) -> str:
    try:
        return date.fromisoformat(text).isoformat()
    except ValueError:
        raise ValueError("should be a date such as 2025-01-31") from None


Columns = Annotated[dict[Text, Text | None], AfterValidator(_columns)]
Encoding = Annotated[Text, AfterValidator(checked_encoding)]
Header = Annotated[list[Text], Field(min_length=1)]
PromptTemplate = Annotated[
    list[Annotated[str, AfterValidator(checked_by(parse_template))]], Field(min_length=1)
]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
TwoFractions = Annotated[list[Fraction], Field(min_length=2, max_length=2)]
Betas = Annotated[TwoFractions, expecting("two numbers from 0 to below 1")]
Off = Annotated[Literal[False], Tag("<switch>")]


class Source(Section):
    path: Text | None = None
    hub: Text | None = None
    subset: Text | None = None
    split: Annotated[str, AfterValidator(checked_by(parse_split))] | None = None
    data_files: Annotated[list[Text], Field(min_length=1)] | None = None
    revision: Text | None = None
    format: Annotated[str, AfterValidator(_format), ANY_CASE] | None = None
    columns: Columns | None = None
    prompt_template: PromptTemplate | None = None
    system: Text | None = None
    encoding: Encoding | None = None
    header: Header | None = None
    limit: Count | None = None
    sample: Count | None = None
    repeat: Count = 1

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("should have either a path or a hub")
        return self

    @model_serializer
    def as_written(self) -> Any:
        keys = {key: value for key, value in self if value != Source.model_fields[key].default}
        return self.path if list(keys) == ["path"] else keys


OneSource = Annotated[Source, Tag("<section>")]
Sources = Annotated[list[Source], Field(min_length=1), Tag("<list>")]
Share = Annotated[
    Annotated[int, Field(gt=1)] | Annotated[float, Field(gt=0, lt=1)],
    expecting("a fraction between 0 and 1, or a whole number of rows above 1"),
    Tag("<number>"),
]
Absent = Annotated[None, Tag("<null>")]
ROLES = ("train", "val", "test")


def _by_form(description: str) -> pydantic.Discriminator:
    message = f"should be {description}"
    return pydantic.Discriminator(_form, custom_error_type="form", custom_error_message=message)


class TemplateFrom(Section):
    model_config = pydantic.ConfigDict(serialize_by_alias=True)

    model: Text = Field(alias="from")
    revision: Text = "main"


class Data(Section):
    train: Annotated[OneSource | Sources, _by_form("a file, a source or a list of them")]
    val: Annotated[
        OneSource | Sources | Share | Absent,
        _by_form("a fraction, a number of rows, a file, a source or a list of them"),
    ] = None
    test: Annotated[
        OneSource | Sources | Absent, _by_form("a file, a source or a list of them")
    ] = None
    split_by: Literal["prompt", "row"] = "prompt"
    columns: Columns = Field(default_factory=dict)
    prompt_template: PromptTemplate | None = None
    encoding: Encoding = "utf-8"
    header: Header | None = None
    special_tokens: Literal["error", "text", "token"] = "error"
    system: Text | None = None
    chat_template: Annotated[
        Text | Literal[False] | TemplateFrom | None,
        expecting("a Jinja file, chatml, {from: MODEL} or false"),
    ] = None
    chat_template_kwargs: dict[Identifier, pydantic.JsonValue] = Field(default_factory=dict)
    date: Annotated[str, AfterValidator(_day)] | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    max_length: Count = 2048
    overlong: Literal["error", "drop", "truncate"] = "error"
    drop_fully_masked: bool = False
    shuffle: bool = True

    def sources(self, role: str) -> dict[str, Source]:
        """Return the sources of one of the `ROLES`, by their dotted keys."""
        value = getattr(self, role)
        if isinstance(value, list):
            return {f"data.{role}.{number}": source for number, source in enumerate(value)}
        return {f"data.{role}": value} if isinstance(value, Source) else {}

    def all_sources(self) -> dict[str, Source]:
        return {key: source for role in ROLES for key, source in self.sources(role).items()}

    @property
    def splits_train(self) -> bool:
        """Whether the validation rows are held out of data.train."""
        return isinstance(self.val, int | float)

    @property
    def has_held_out(self) -> bool:
        return bool(self.val or self.test)


class LastLayers(Section):
    last: Count


class Lora(Section):
    rank: Count = 16
    alpha: Positive | None = None
    dropout: Fraction = 0.0
    target_modules: Annotated[
        Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)],
        expecting("all-linear or a list of module names"),
    ] = "all-linear"
    layers: Annotated[
        Annotated[list[Whole], Field(min_length=1)] | LastLayers | None,
        expecting("a list of layers' numbers, or such as {last: 16}"),
    ] = None
    rslora: bool = False
    dora: bool = False
    lr_ratio: Positive = 1.0
    modules_to_save: list[Text] = Field(default_factory=list)
    rank_pattern: dict[Text, Count] = Field(default_factory=dict)
    alpha_pattern: dict[Text, Positive] = Field(default_factory=dict)
    init_from: Text | None = None


PositiveOrAuto = Annotated[Positive | Literal["auto"], expecting("a positive number or auto")]


class Optimizer(Section):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: PositiveOrAuto = "auto"
    head_lr_ratio: PositiveOrAuto = "auto"
    betas: Betas = Field(default=[0.9, 0.999])
    eps: Annotated[float, Field(ge=1e-30)] = 1e-8  # smaller ones vanish in float32
    bias_correction: bool = True
    momentum: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    min_lr_ratio: Fraction = 0.0
    warmup_ratio: Fraction = 0.1
    warmup_steps: Whole | None = None
    clip: NonNegative = 1.0

    @property
    def unused_keys(self) -> set[str]:
        return {"betas", "eps", "bias_correction"} if self.name == "sgd" else {"momentum"}


def _duration(text: Any) -> Any:
    if text is not None:
        parse_seconds(text)
    return text


Epochs = Count | Annotated[float, Field(gt=0, lt=2**31)]
Interval = Annotated[Count | Literal["epoch"] | None, expecting("a positive whole number or epoch")]


class Training(Section):
    epochs: Annotated[Epochs, expecting("a positive number")] = 1
    max_steps: Count | None = None
    max_time: Annotated[str | None, BeforeValidator(_duration)] = None
    batch_size: Count = 8
    batch_unit: Literal["rows", "packed"] = "rows"
    micro_tokens: Annotated[
        Count | Literal["auto"], expecting("a positive whole number or auto")
    ] = "auto"
    share_prefixes: bool = True
    seed: Whole = 0
    eval_every: Interval = None
    save_every: Interval = None
    keep: Count = 2
    patience: Count | None = None
    best_metric: Text = "eval_loss"
    deterministic: bool = False


_ONLY_FP32 = one_of(["fp32"], "must be fp32 (in 16 bits, most updates would be rounded away)")


class Precision(Section):
    compute: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    weights: Annotated[Literal["fp32"], _ONLY_FP32] = "fp32"
    initial_scale: Annotated[float, Field(ge=1, le=2**48)] = 65536.0
    growth_factor: Annotated[float, Field(gt=1, le=1e6)] = 2.0
    backoff_factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    growth_interval: Count = 2000
    dynamic: bool = True

    @property
    def unused_keys(self) -> set[str]:
        adapting = {"growth_factor", "backoff_factor", "growth_interval"}
        if self.compute != "fp16":
            return {"initial_scale", "dynamic", *adapting}
        return set() if self.dynamic else adapting


_POLICIES = ("auto", *NAMED_POLICIES)
_POLICY_FORMS = "{memory_budget: 8GiB}, {binomial: SLOTS} or {custom: file.py:function}"
_POLICY_NAME = one_of(_POLICIES, f"should be {', '.join(_POLICIES)}, {_POLICY_FORMS}")


class CheckpointPolicy(Section):
    """The gradient checkpointing policy: a name, or a mapping of one of the other keys."""

    name: Annotated[str | None, _POLICY_NAME, ANY_CASE] = None
    memory_budget: Annotated[int | str | None, BeforeValidator(checked_by(parse_bytes))] = None
    binomial: Count | None = None
    custom: Annotated[
        Annotated[str, Field(pattern=FUNCTION)] | None, expecting("file.py:function")
    ] = None

    @model_validator(mode="after")
    def _one(self) -> Self:
        if sum(value is not None for _, value in self) > 1:
            raise ValueError("should be one policy")
        return self

    @property
    def chosen(self) -> str:
        return self.name or next((key for key, value in self if value is not None), "auto")

    @model_serializer
    def as_written(self) -> Any:
        value = None if self.name else getattr(self, self.chosen, None)
        return self.chosen if value is None else {self.chosen: value}


EXPORT_TYPES = ("merged", *(kind.value for kind in FileType))
_EXPORT_TYPE = one_of(EXPORT_TYPES, f"should be one of {', '.join(EXPORT_TYPES)}")


class Export(Section):
    type: Annotated[str, _EXPORT_TYPE, ANY_CASE]
    max_kl: NonNegative | None = None
    calibrate: bool = False


AnyTask = Annotated[pydantic.SerializeAsAny[Task], BeforeValidator(parse_task)]


class Recipe(Section):
    model: Model
    task: AnyTask = Field(default_factory=SftTask)
    data: Data
    lora: Annotated[
        Annotated[Lora, Tag("<section>")] | Off, _by_form("a section of keys, or false")
    ] = Field(default_factory=Lora)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    training: Training = Field(default_factory=Training)
    precision: Precision = Field(default_factory=Precision)
    checkpoint_policy: CheckpointPolicy = Field(default_factory=CheckpointPolicy)
    device: Annotated[Text, ANY_CASE] = "auto"
    output: Text | None = None
    eval: Eval = Field(default_factory=Eval)
    export: list[Annotated[Export, short_for("type")]] = Field(default_factory=list)
    gates: dict[str, Bounds] = Field(default_factory=dict)
    log: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _task_defaults(self) -> Self:
        is_usual = self.task.batch_size == self.training.batch_size
        if not is_usual and "batch_size" not in self.training.model_fields_set:
            self.training.batch_size = self.task.batch_size
        return self

    def input_paths(self) -> list[Path]:
        """Return the files and folders that a run reads, and so must not replace."""
        sources = self.data.all_sources().values()
        models = [self.model.path, *(getattr(x, k) for _, x, k in self.task.model_references())]
        paths = [str(path) for x in sources if x.path for path in matching_paths(x.path)]
        paths += [x + part for x in models for part in ("", "/model", f"/{CANDIDATE}")]
        paths += [f"{x}/adapter" for x in models[1:]]
        paths += [str(self.data.chat_template), *self.task.code_files, *self.metric_files]
        if self.lora and self.lora.init_from:
            paths += [self.lora.init_from, f"{self.lora.init_from}/adapter"]
        return [path for path in map(Path, paths) if path.is_absolute() and path.exists()]

    @property
    def best_metric(self) -> str:
        """The metric that early stopping follows. Not every task has a validation loss."""
        if (written := self.training.best_metric) in (x.name for x in self.eval.metrics):
            return written
        is_usual = written.lower() == Training().best_metric
        return self.task.metrics[0] if is_usual else written.lower()

    @property
    def validation_metrics(self) -> list[str]:
        """The names of the metrics that a gate or `best_metric` may choose from."""
        built_in = BUILT_IN_METRICS if self.task.has_lm_head else ()
        names = [*self.task.metrics, *built_in, *(x.name for x in self.eval.metrics)]
        return list(dict.fromkeys(names))

    @property
    def answer_metrics(self) -> dict[str, str]:
        """Each metric of answers to measure, as its name or file.py:function, with its key."""
        named = {f"gates.{x}": split_gate(x)[1] for x in self.gates}
        named["training.best_metric"] = self.best_metric
        asked = {metric.reference: "eval.metrics" for metric in self.eval.metrics}
        asked |= {x: key for key, x in named.items() if x in BUILT_IN_METRICS and x not in asked}
        return asked or ({"exact_match": "eval"} if self.task.eval_asks_exact_match(self) else {})

    @property
    def needs_answers(self) -> bool:
        """Whether the held-out rows are answered, for a metric or to compare an export's."""
        return bool(self.answer_metrics) or any(x.endswith(f".{SAME_ANSWERS}") for x in self.gates)

    @property
    def stops_by_answers(self) -> bool:
        """Whether generated answers decide which weights are kept."""
        return self.best_metric not in self.task.metrics

    @property
    def metric_files(self) -> list[str]:
        return [metric.file for metric in self.eval.metrics if metric.file]

    @property
    def models_to_beat(self) -> list[str]:
        """The models that gates name in `better_than`, apart from the baseline."""
        named = dict.fromkeys(bounds.better_than for bounds in self.gates.values())
        return [name for name in named if name and name != BASELINE]

    def export_metrics(self, kind: str) -> list[str]:
        """Return the metrics of a type of export that gates are set on."""
        return [metric for export, metric in map(split_gate, self.gates) if export == kind]


# Keys that hold a path, as a source's does, and those that hold a path or a Hub id.
FILE_KEYS = ("output", "checkpoint_policy.custom", "data.chat_template")
MODEL_KEYS = ("model.path", "lora.init_from", "data.chat_template.from")
LISTS = ("export", "log")
# A section given as a single value stands for this key of it.
SHORT_FORMS = {"model": "path", "task": "name", "precision": "compute", "checkpoint_policy": "name"}


def known_keys(kind: Any = Recipe, prefix: str = "") -> list[str]:
    """Return every key of a recipe, dotted."""
    if kind is Task or not (isinstance(kind, type) and issubclass(kind, Section)):
        members = TASKS.values() if kind is Task else get_args(kind)
        return list(dict.fromkeys(key for x in members for key in known_keys(x, prefix)))
    keys = []
    for name, field in kind.model_fields.items():
        key = prefix + (field.alias or name)
        keys += [key, *known_keys(field.annotation, f"{key}.")]
    return keys
