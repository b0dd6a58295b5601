"""A recipe's `task`, and what each task reads and measures."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_serializer, model_validator

from engine.data.labels import class_name
from engine.data.shapes import Wanted
from engine.errors import InputError
from engine.train.matching import checked_pattern
from entrenar_cli.recipe.sections import Count, NonNegative, Section, Text

FUNCTION = r".\.py:\w+$"  # file.py:function
BUILT_IN = ("exact_match", "regex", "json")


class Kind(NamedTuple):
    rows: Wanted
    keys: tuple[str, ...]  # of the section
    metrics: tuple[str, ...]  # that validation gives
    rates: tuple[float, float]  # what `lr: auto` is for an adapter, and for all weights


USUAL, GENTLE = (2e-4, 2e-5), (5e-6, 1e-6)
PREFERENCE_METRICS = ("eval_loss", "reward_accuracy", "reward_margin", "exact_match")
GRPO_KEYS = ("num_generations", "num_iterations", "temperature", "max_new_tokens", "epsilon")
KINDS = {
    "sft": Kind(Wanted.EXAMPLES, (), ("eval_loss", "exact_match"), USUAL),
    "dpo": Kind(Wanted.PAIRS, ("beta",), PREFERENCE_METRICS, GENTLE),
    "orpo": Kind(Wanted.PAIRS, ("beta",), PREFERENCE_METRICS, GENTLE),
    "simpo": Kind(Wanted.PAIRS, ("beta", "gamma"), PREFERENCE_METRICS, GENTLE),
    "grpo": Kind(
        Wanted.PROMPTS, (*GRPO_KEYS, "beta", "rewards"), ("reward", "exact_match"), GENTLE
    ),
    "classify": Kind(
        Wanted.CLASSES, ("labels", "multi_label"), ("eval_loss", "accuracy", "macro_f1"), USUAL
    ),
    "regress": Kind(Wanted.VALUES, ("loss", "standardize"), ("eval_loss", "mae"), USUAL),
}
VALIDATION_METRICS = tuple(dict.fromkeys(x for kind in KINDS.values() for x in kind.metrics))
STEP_METRICS = ("reward", "reward_accuracy", "reward_margin")  # which need no validation data


def _reward_name(name: str) -> str:
    if name.lower() in BUILT_IN:
        return name.lower()
    if not re.search(FUNCTION, name):
        raise ValueError(f"should be {', '.join(BUILT_IN)} or file.py:function")
    return name


class Reward(Section):
    name: Annotated[str, AfterValidator(_reward_name)]
    weight: float = 1.0
    pattern: Annotated[Text, AfterValidator(checked_pattern)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Reward) else {"name": value}

    @model_validator(mode="after")
    def _pattern_for_regex(self) -> Self:
        if (self.name == "regex") != (self.pattern is not None):
            raise ValueError(
                "should have a pattern only as regex, which needs one: {name: regex, pattern: ...}"
            )
        return self

    @model_serializer
    def as_written(self) -> Any:
        return {key: value for key, value in self if value is not None}


def _class_names(labels: Any) -> Any:
    if isinstance(labels, list) and any(isinstance(name, bool) for name in labels):
        raise ValueError("should have names such as 'no' and 'true' in quotes")
    try:
        names = list(map(class_name, labels)) if isinstance(labels, list) else []
    except InputError:
        names = []
    if labels is not None and not 1 < len(set(names)) == len(names):
        raise ValueError("should be a list of two or more different names")
    return names or None


class Task(Section):
    name: Literal["sft", "dpo", "orpo", "simpo", "grpo", "classify", "regress"] = "sft"
    beta: NonNegative | None = None
    gamma: NonNegative = 0.5
    num_generations: Annotated[int, Field(ge=2, le=4096)] = 8
    num_iterations: Count = 1
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    max_new_tokens: Count = 256
    epsilon: NonNegative = 0.2
    rewards: Annotated[list[Reward], Field(min_length=1)] = Field(
        default=[Reward(name="exact_match")]
    )
    labels: Annotated[list[Any] | None, BeforeValidator(_class_names)] = None
    multi_label: bool | None = None
    loss: Literal["mse", "l1", "smooth_l1"] = "mse"
    standardize: bool = True

    @model_validator(mode="after")
    def _usual_beta(self) -> Self:
        if self.beta is None and "beta" in self.kind.keys:
            self.beta = 0.0 if self.name == "grpo" else 0.1
        return self

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

    @property
    def has_head(self) -> bool:
        return self.name in ("classify", "regress")

    @property
    def examples_per_row(self) -> int:
        return self.num_generations if self.name == "grpo" else 1

    @property
    def rewards_exact_match(self) -> bool:
        return self.name == "grpo" and any(x.name == "exact_match" for x in self.rewards)

    @property
    def unused_keys(self) -> set[str]:
        return Task.model_fields.keys() - {"name", *self.kind.keys}
