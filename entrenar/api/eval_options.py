"""The options of `eval` and `compare`, and the checked request that they amount to."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

from engine.errors import InputError
from engine.events import warn
from engine.train.exact_match import with_group
from entrenar.api.arguments import as_list, refuse_given, refuse_unknown, require_integers
from entrenar.api.call import StrPath
from entrenar.api.eval_gates import EvalGates
from entrenar.api.held_out import HeldOutRows
from entrenar.data.in_memory import Data, as_file
from entrenar.data_reader import Columns
from entrenar.evaluation.answer_metrics import UserMetric, load_metrics
from entrenar.evaluation.evaluator import AnswerSettings
from entrenar.metrics import BUILT_IN_METRICS
from entrenar.recipe.evaluation import metric_reference
from entrenar.recipe.loading import RecipeSource
from entrenar.recipe.sections import FUNCTION


class EvalOptions(TypedDict, total=False):
    """The options of `entrenar eval` and `entrenar compare`."""

    recipe: RecipeSource | None  # whose validation rows, metrics and gates are used
    metric: str | Sequence[str] | None
    gate: str | Sequence[str] | None  # such as "exact_match>=0.5"
    generate: bool  # short for the metric exact_match
    extract: str | None
    max_new_tokens: int | None
    limit: int | None
    column: Columns
    encoding: str | None
    system: str | None
    chat_template: StrPath | None
    base: StrPath | None
    device: str
    precision: str


class EvalRequest(NamedTuple):
    """The rows, the metrics and the gates that a call asks for."""

    rows: HeldOutRows
    settings: AnswerSettings
    other_metrics: Sequence[str]  # that the caller names, and that need no answers
    gates: EvalGates

    @classmethod
    def of(
        cls, models: Sequence[str], data: Data | None, options: EvalOptions, shows_answers: bool
    ) -> Self:
        """Check a call's options. With `shows_answers`, they need no metric to have an effect."""
        refuse_unknown(options, EvalOptions.__annotations__)
        rows = _rows(models, data, options)
        gated_recipe = None if options.get("recipe") is None else rows.recipe
        gates = EvalGates.of(as_list("gate", options.get("gate")), gated_recipe)
        named = as_list("metric", options.get("metric"))
        named += ["exact_match"] if options.get("generate") else []
        references = [_reference(name) for name in named if _is_of_answers(name)]
        if rows.recipe and (not named or gates.of_recipe):
            references += rows.recipe.answer_metrics
        references += [name for name in gates.metrics if name in BUILT_IN_METRICS]
        settings = _answer_settings([*dict.fromkeys(references)], rows, options, shows_answers)
        return cls(rows, settings, [name for name in named if not _is_of_answers(name)], gates)

    @property
    def files(self) -> list[Path]:
        """The files that the call reads besides its models', and so must not replace."""
        code = [metric.file for metric in self.settings.metrics if isinstance(metric, UserMetric)]
        return [*self.rows.files, *code]


def _rows(models: Sequence[str], data: Data | None, options: EvalOptions) -> HeldOutRows:
    file, template = None if data is None else as_file(data, "data"), options.get("chat_template")
    return replace(
        HeldOutRows.of(models, file, options.get("recipe")),
        column=options.get("column"),
        encoding=options.get("encoding"),
        system=options.get("system"),
        chat_template=None if template is None else os.fspath(template),
    )


def _answer_settings(
    references: list[str], rows: HeldOutRows, options: EvalOptions, shows_answers: bool
) -> AnswerSettings:
    """Return the settings that the options give, and where they give none, the recipe's."""
    tokens, limit = options.get("max_new_tokens"), options.get("limit")
    require_integers(1, max_new_tokens=tokens, limit=limit)
    extract = _pattern(options.get("extract"))
    reason = "without ‹generate› or a ‹metric› of answers"
    if not references:
        refuse_given(reason, extract=extract)
    if not references and not shows_answers:
        refuse_given(reason, max_new_tokens=tokens, limit=None if rows.are_prompts else limit)
    if (recipe := rows.recipe) and recipe.task.has_lm_head:
        is_set = recipe.needs_answers and "max_new_tokens" in recipe.eval.model_fields_set
        tokens = tokens or (recipe.eval.max_new_tokens if is_set else None)
        extract, limit = extract or recipe.eval.extract, limit or recipe.eval.limit
    elif references and not extract and rows.loaded and rows.loaded.recipe.eval.extract:
        warn("with ‹data›, the run's eval.extract is used only if ‹recipe› names its recipe.yaml")
    metrics = load_metrics(references, extract, "‹metric›")
    if len({metric.name for metric in metrics}) < len(metrics):
        raise InputError("‹metric› names two functions that are called the same")
    return AnswerSettings(metrics, limit, tokens)


def _is_of_answers(metric: str) -> bool:
    return metric.lower() in BUILT_IN_METRICS or bool(re.search(FUNCTION, metric))


def _reference(metric: str) -> str:
    try:
        reference = metric_reference(metric)
    except ValueError as error:
        raise InputError(f"‹metric› {error}") from None
    is_built_in = reference in BUILT_IN_METRICS
    return reference if is_built_in else str(Path(reference).expanduser().resolve())


def _pattern(text: str | None) -> str | None:
    try:
        return None if text is None else with_group(*as_list("extract", [text]))
    except ValueError as error:
        raise InputError(f"‹extract› {error}") from None
