"""The sections of a recipe that say how its result is judged: `eval` and `gates`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_serializer, model_validator

from engine.train import retrieval
from engine.train.exact_match import USUAL_NEW_TOKENS, with_group
from engine.train.statistics import LOWER_IS_BETTER
from entrenar.gates import Comparison, Gate
from entrenar.metrics import BUILT_IN_METRICS, SAME_ANSWERS
from entrenar.recipe.sections import FUNCTION, Count, Section, Text, short_for

BASELINE = "baseline"
COST_METRICS = ("tokens_per_second", "computed_tokens_per_second", "peak_bytes", "planned_bytes")
RUN_METRICS = ("steps", "skipped_steps", "loss", *COST_METRICS)
FRACTIONS = (
    *(*BUILT_IN_METRICS, SAME_ANSWERS, "accuracy", "macro_f1", "reward_accuracy"),
    *("matthews", "pearson", "spearman", *retrieval.METRICS),
)
# A user's metric is stored under its function's name, beside these fields of summaries and rows.
RESERVED_NAMES = {
    *(*RUN_METRICS, *BUILT_IN_METRICS, *LOWER_IS_BETTER, SAME_ANSWERS, BASELINE),
    *("status", "task", "step", "best_step", "differences", "test", "settings", "warnings"),
    *("device", "hardware", "self_check", "ranks", "precision", "policy", "fallbacks", "error"),
    *("gates", "exports", "versions", "revisions", "data_hashes", "rows", "classes", "confusions"),
    *("generated", "reference", "finish_reason", "tool_calls", "tokens", "token_accuracy", "worst"),
    *("output", "macro_f1", "probability", "nll", "earlier_turns", "reference_tool_calls"),
}


def metric_reference(text: str) -> str:
    """Return a built-in metric's name or a file.py:function, or else raise ValueError."""
    if text.lower() in BUILT_IN_METRICS:
        return text.lower()
    if not re.search(FUNCTION, text):
        raise ValueError(f"should be {', '.join(BUILT_IN_METRICS)} or file.py:function")
    if (name := text.rpartition(":")[2]) in RESERVED_NAMES:
        raise ValueError(f"should name a function that is not called {name}, as that name is taken")
    return text


class Metric(Section):
    """An item of eval.metrics: a built-in metric, or a function of the user's."""

    reference: Annotated[str, AfterValidator(metric_reference)]

    @property
    def name(self) -> str:
        return self.reference.rpartition(":")[2]

    @property
    def file(self) -> str:
        return self.reference.rpartition(":")[0]

    @model_serializer
    def as_written(self) -> str:
        return self.reference


class Eval(Section):
    baseline: bool = True
    metrics: list[Annotated[Metric, short_for("reference")]] = Field(default_factory=list)
    extract: Annotated[str, AfterValidator(with_group)] | None = None
    max_new_tokens: Count = USUAL_NEW_TOKENS  # unless it is set, long references raise it
    limit: Count | None = None

    @property
    def sets_answers(self) -> bool:
        """Whether it has any key that only affects generated answers."""
        return bool(self.extract or self.limit or self.max_new_tokens != USUAL_NEW_TOKENS)


class Bounds(Section):
    min: float | None = None
    max: float | None = None
    better_than: Text | None = None
    by: float = 0.0

    @model_validator(mode="after")
    def _passable(self) -> Self:
        if self.min is None and self.max is None and self.better_than is None:
            raise ValueError("should have a min or a max, or better_than")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("should have a min that is at most its max")
        if self.by and self.better_than is None:
            raise ValueError("should have better_than, of which by is the margin")
        return self

    def gate(self, metric: str, value: float, others: Mapping[str, Mapping[str, float]]) -> Gate:
        """Return the gate on a value. `others` has the metrics of what `better_than` may name."""
        if (model := self.better_than) is None:
            return Gate(value, self.min, self.max)
        name = Path(model).name if Path(model).is_absolute() else model  # a summary has no paths
        comparison = Comparison(name, others[model][metric], self.by, metric in LOWER_IS_BETTER)
        return Gate(value, self.min, self.max, comparison)


def split_gate(name: str) -> tuple[str, str]:
    """Return the type of export that a gate is on, or "" for the result, and the gate's metric."""
    export, _, metric = name.rpartition(".")
    return export, metric
