"""The keys of a recipe, with their types and defaults."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_serializer,
    model_validator,
)
from pydantic import ValidationError as PydanticError

from engine.passes.policies import NAMED
from engine.units import parse_bytes
from entrenar_cli.choices import FileType


def _expecting(description: str) -> WrapValidator:
    """One message for a key that takes several forms, instead of one for each form."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except PydanticError:
            raise ValueError(f"should be {description}") from None

    return WrapValidator(validate)


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Model(Section):
    path: Text
    revision: Text = "main"
    quantize: Literal["none", "nf4"] = "none"


class Task(Section):
    name: Literal["sft"] = "sft"


class Data(Section):
    train: Annotated[Text, _expecting("the path of a JSON Lines file")]
    val: Annotated[Text | None, _expecting("the path of a JSON Lines file")] = None
    max_length: Count = 2048
    overlong: Literal["error", "drop", "truncate"] = "error"
    shuffle: bool = True


class Lora(Section):
    rank: Count = 16
    alpha: Positive | None = None
    dropout: Fraction = 0.0
    target_modules: Annotated[
        Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)],
        _expecting("all-linear or a list of module names"),
    ] = "all-linear"
    rslora: bool = False
    init_from: Text | None = None


class Optimizer(Section):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: Annotated[Positive | Literal["auto"], _expecting("a positive number or auto")] = "auto"
    betas: Annotated[
        list[Fraction],
        Field(min_length=2, max_length=2),
        _expecting("two numbers from 0 to below 1"),
    ] = Field(default=[0.9, 0.999])
    eps: Annotated[float, Field(ge=1e-30)] = 1e-8  # smaller ones vanish in float32
    momentum: Fraction = 0.0
    weight_decay: NonNegative = 0.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_ratio: Fraction = 0.03
    warmup_steps: Whole | None = None
    clip: NonNegative = 1.0

    @property
    def unused_keys(self) -> set[str]:
        return {"betas", "eps"} if self.name == "sgd" else {"momentum"}


class Training(Section):
    epochs: Count = 1
    max_steps: Count | None = None
    batch_size: Count = 8
    micro_tokens: Annotated[
        Count | Literal["auto"], _expecting("a positive whole number or auto")
    ] = "auto"
    seed: Whole = 0
    eval_every: Count | None = None


def _only_fp32(name: Any) -> Any:
    if name != "fp32":
        raise ValueError("must be fp32 (in 16 bits, most updates would be rounded away)")
    return name


class Precision(Section):
    compute: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    weights: Annotated[Literal["fp32"], BeforeValidator(_only_fp32)] = "fp32"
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


def _amount(amount: Any) -> Any:
    parse_bytes(amount)
    return amount


def _policy_name(name: Any) -> Any:
    if name not in (*NAMED, "auto"):
        forms = "{memory_budget: 8GiB}, {binomial: SLOTS} or {custom: file.py:function}"
        raise ValueError(f"should be auto, {', '.join(NAMED)}, {forms}")
    return name


class CheckpointPolicy(Section):
    """A name, or a mapping of one of the other keys."""

    name: Annotated[str | None, BeforeValidator(_policy_name)] = None
    memory_budget: Annotated[int | str | None, BeforeValidator(_amount)] = None
    binomial: Count | None = None
    custom: Annotated[
        Annotated[str, Field(pattern=r".\.py:\w+$")] | None, _expecting("file.py:function")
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


def _export_type(name: Any) -> Any:
    if name not in EXPORT_TYPES:
        raise ValueError(f"should be one of {', '.join(EXPORT_TYPES)}")
    return name


class Export(Section):
    type: Annotated[str, BeforeValidator(_export_type)]
    max_kl: NonNegative | None = None
    calibrate: bool = False

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Export) else {"type": value}


class Recipe(Section):
    model: Model
    task: Task = Field(default_factory=Task)
    data: Data
    lora: Lora = Field(default_factory=Lora)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    training: Training = Field(default_factory=Training)
    precision: Precision = Field(default_factory=Precision)
    checkpoint_policy: CheckpointPolicy = Field(default_factory=CheckpointPolicy)
    device: Text = "auto"
    output: Text | None = None
    export: list[Export] = Field(default_factory=list)


# Keys that hold a path, and those that hold a path or a Hub id.
FILE_KEYS = ("data.train", "data.val", "output", "checkpoint_policy.custom")
MODEL_KEYS = ("model.path", "lora.init_from")
LISTS = ("export",)  # of sections
# A section given as a single value stands for this key of it.
SHORT_FORMS = {"model": "path", "task": "name", "precision": "compute", "checkpoint_policy": "name"}
# What other tools call a setting, and what to write here.
FOREIGN_KEYS = {
    "learning_rate": "did you mean 'optimizer.lr'?",
    "r": "did you mean 'lora.rank'?",
    "lora_r": "did you mean 'lora.rank'?",
    "lora_alpha": "did you mean 'lora.alpha'?",
    "gradient_checkpointing": "did you mean 'checkpoint_policy'?",
    "load_in_4bit": "did you mean 'model.quantize: nf4'?",
    "gradient_accumulation_steps": "raise training.batch_size instead, which costs no memory",
}


def known_keys(section: type[Section] = Recipe, prefix: str = "") -> list[str]:
    """Every key, with dots."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += known_keys(kind, f"{prefix}{name}.")
    return keys
