"""What `eval` and `compare` have in common: their options, and the scoring of one model."""

import gc
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

from engine.backends.protocol import Backend
from engine.data.dataset import Dataset
from engine.data.formats.row_formats import PAIR, DatasetKind
from engine.data.labels import Problem
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError, RunError, suggestion
from engine.events import only_warnings, warn
from engine.graph.dtypes import DType, HostArray
from engine.models.config import DecoderConfig
from engine.models.decoder import LanguageModel
from engine.models.pretrained import PretrainedModel
from engine.models.runnable import open_runnable
from engine.runtime.devices import open_device
from engine.train.exact_match import with_group
from engine.train.objectives.base import Objective, RowResult, Scores, column
from engine.train.objectives.regress import Regress
from engine.train.objectives.sft import Sft
from engine.train.objectives.simpo import Simpo
from engine.train.statistics import Statistic, mean
from entrenar.api.arguments import as_list, refuse_given, require_choice, require_integers
from entrenar.api.call import StrPath
from entrenar.api.eval_gates import EvalGates, apply_gates
from entrenar.api.held_out import HeldOutRows
from entrenar.choices import ComputeType
from entrenar.data.in_memory import Data, as_file
from entrenar.data.labels import classification, describe_labels, first_index_label
from entrenar.data_reader import Columns
from entrenar.evaluation.answer_metrics import UserMetric, load_metrics
from entrenar.evaluation.evaluator import AnswerSettings, Evaluation, Evaluator, LoadedModel
from entrenar.gates import with_gates
from entrenar.generation import report_cut_answers
from entrenar.job.evaluators import prediction_kind
from entrenar.metrics import BUILT_IN_METRICS
from entrenar.out_of_memory import SHORTER_ANSWERS, argument_remedies, suggesting_on_oom
from entrenar.recipe.evaluation import BASELINE, metric_reference
from entrenar.recipe.loading import RecipeSource
from entrenar.recipe.sections import FUNCTION
from entrenar.results import Result
from entrenar.tasks.base import TaskInputs

PER_TOKEN = ("loss", "perplexity", "token_accuracy")
LARGEST_EXPONENT = 700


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


class Candidate(NamedTuple):
    """A model to score, whose rows are read and checked, and whose weights are not yet loaded."""

    name: str
    config: DecoderConfig
    load: Callable[[Backend, DType], LanguageModel]
    files: Sequence[Path]
    evaluator: Evaluator
    of_pairs: Evaluator | None  # for preference pairs, whose chosen answers `evaluator` has

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that scoring it gives."""
        names = {
            DatasetKind.CLASSES: ["loss", "accuracy", "macro_f1"],
            DatasetKind.VALUES: ["loss", "mae"],
            DatasetKind.PROMPTS: ["reward"],
        }.get(self.evaluator.dataset.sources[0].kind, list(PER_TOKEN))
        names += ["preference_accuracy"] * bool(self.of_pairs)
        return [*names, *(metric.name for metric in self.evaluator.settings.metrics)]

    def has_tokens_of(self, other: "Candidate") -> bool:
        """Whether its metrics of tokens, if it has any, are over the same tokens as another's."""
        ours, theirs = self.evaluator.dataset, other.evaluator.dataset
        return "perplexity" not in self.metrics or ours.trains_same_tokens(theirs)


@dataclass(frozen=True)
class Scorer:
    """The rows, the metrics and the device of one call, on which it scores any number of models."""

    rows: HeldOutRows
    settings: AnswerSettings
    required: Sequence[str]  # metrics that the caller names, and that need no answers
    gates: EvalGates
    backend: Backend
    precision: str

    @classmethod
    def of(
        cls,
        models: Sequence[str],
        data: Data | None,
        options: EvalOptions,
        shows_answers: bool = False,
    ) -> Self:
        """Check a call's options. With `shows_answers`, they need no metric to have an effect."""
        for name in options.keys() - (known := EvalOptions.__annotations__):
            raise InputError(f"there is no option '{name}'; {suggestion(name, known)}")
        tokens, limit = options.get("max_new_tokens"), options.get("limit")
        require_integers(1, max_new_tokens=tokens, limit=limit)
        precision = require_choice("precision", options.get("precision", "auto"), ComputeType)
        template = options.get("chat_template")
        rows = replace(
            HeldOutRows.of(
                models, None if data is None else as_file(data, "data"), options.get("recipe")
            ),
            column=options.get("column"),
            encoding=options.get("encoding"),
            system=options.get("system"),
            chat_template=None if template is None else os.fspath(template),
        )
        recipe, extract = rows.recipe, _pattern(options.get("extract"))
        gates = EvalGates.of(
            as_list(options.get("gate")), None if options.get("recipe") is None else recipe
        )
        named = [*as_list(options.get("metric")), *["exact_match"] * options.get("generate", False)]
        asked = [
            _reference(x) for x in named if x.lower() in BUILT_IN_METRICS or re.search(FUNCTION, x)
        ]
        required = [
            x for x in named if x.lower() not in BUILT_IN_METRICS and not re.search(FUNCTION, x)
        ]
        if recipe and (not named or gates.of_recipe):
            asked += recipe.answer_metrics
        asked = list(dict.fromkeys([*asked, *(x for x in gates.metrics if x in BUILT_IN_METRICS)]))
        if not asked:
            of_answers = {} if shows_answers else {"max_new_tokens": tokens, "limit": limit}
            refuse_given(
                "without ‹generate› or a ‹metric› of answers", extract=extract, **of_answers
            )
        if recipe:
            is_set = recipe.needs_answers and "max_new_tokens" in recipe.eval.model_fields_set
            tokens = tokens or (
                recipe.eval.max_new_tokens if is_set and not recipe.task.has_head else None
            )
            extract, limit = extract or recipe.eval.extract, limit or recipe.eval.limit
        metrics = load_metrics(asked, extract, "‹metric›")
        if len({metric.name for metric in metrics}) < len(metrics):
            raise InputError("‹metric› names two functions that are called the same")
        backend = open_device(str(options.get("device", "auto")).lower())
        return cls(
            rows, AnswerSettings(metrics, limit, tokens), required, gates, backend, precision
        )

    def open(self, name: str, base: str | None = None) -> Candidate:
        """Open a model. The base of the recipe is set up as the recipe's run starts from it."""
        model, recipe = open_runnable(name, base), self.rows.recipe
        whole = (
            model.base.name if isinstance(model, PretrainedModel) and not model.adapter else None
        )
        if recipe and whole == recipe.model.path and not (recipe.lora and recipe.lora.init_from):
            return self.open_baseline()._replace(name=name, files=model.files())
        return self._candidate(
            name, model.config, model.example_tokenizer(), model.load, model.files()
        )

    def open_baseline(self) -> Candidate:
        """Open the recipe's starting model, with its template, its new tokens and its new head."""
        setup, tokenizer = self.rows.job.setup, self.rows.job.tokenizer
        return self._candidate(BASELINE, setup.config, tokenizer, setup.load_start, [])

    @property
    def files(self) -> list[Path]:
        """The files that the call reads besides its models', and so must not replace."""
        return [
            *self.rows.files,
            *(x.file for x in self.settings.metrics if isinstance(x, UserMetric)),
        ]

    def gates_on(self, candidate: Candidate) -> Callable[[Result, Scores], Result]:
        """Check the gates on a model, and return a function that adds them to its result."""
        gates = self.gates.applicable(candidate.metrics)
        named = dict.fromkeys(bounds.better_than for bounds in gates.values())
        others = {x: self.open_baseline() if x == BASELINE else self.open(x) for x in named if x}
        for name, bounds in gates.items():
            other = others.get(bounds.better_than or "")
            if other and name == "eval_loss" and not candidate.has_tokens_of(other):
                problem = "this model has other tokens for the rows, so its loss cannot be compared"
                raise InputError(problem, other.name)

        def add_gates(result: Result, scores: Scores) -> Result:
            theirs = {name: self.score(other).scores for name, other in others.items()}
            return (
                with_gates(result, result.text, apply_gates(gates, scores, theirs))
                if gates
                else result
            )

        return add_gates

    def score(self, candidate: Candidate) -> Evaluation:
        """Load a model, and return its evaluation. What a run calls `eval_loss` is its `loss`."""
        evaluator, backend = candidate.evaluator, self.backend
        own = [*[SHORTER_ANSWERS] * bool(evaluator.questions), "shorter rows in ‹data›"]
        gc.collect()  # the model before it
        with suggesting_on_oom(argument_remedies(backend, self.precision, *own)):
            dtype = backend.precision(self.precision, candidate.config.overflows_fp16)
            model = LoadedModel(candidate.load(backend, dtype), backend)
            results = evaluator.forward(model)
            if not math.isfinite(loss := sum(result.get("loss", 0) for result in results)):
                causes = "the model's weights are damaged, or it overflows fp16"
                raise RunError(f"the loss is {loss}; {causes}", candidate.name)
            pairs = candidate.of_pairs.forward(model) if candidate.of_pairs else []
            for result, pair in zip(results, pairs, strict=False):
                result["preference_accuracy"] = pair["reward_accuracy"]
            answered = evaluator.with_answers(results, model)
        return self._evaluation(candidate, answered)

    def _evaluation(self, candidate: Candidate, answered: Sequence[RowResult]) -> Evaluation:
        results, statistics = candidate.evaluator.score(answered)
        report_cut_answers(
            [result["finish_reason"] for result in results if "finish_reason" in result]
        )
        if "eval_loss" in statistics:
            statistics["loss"] = statistics.pop("eval_loss")
        if "perplexity" in candidate.metrics:
            statistics["perplexity"] = _exponential(statistics["loss"])
            statistics["token_accuracy"] = mean(
                *(column(results, x) for x in ("token_accuracy", "tokens"))
            )
        if candidate.of_pairs:
            statistics["preference_accuracy"] = mean(column(results, "preference_accuracy"))
        return Evaluation(results, {name: statistics[name] for name in candidate.metrics})

    def _candidate(
        self,
        name: str,
        config: DecoderConfig,
        tokenizer: ExampleTokenizer,
        load: Callable[[Backend, DType], LanguageModel],
        files: Sequence[Path],
    ) -> Candidate:
        rows, recipe, kind = self.rows, self.rows.recipe, prediction_kind(config.labels)
        if config.labels:
            self._refuse_text_options(name)
        elif recipe and recipe.task.dataset_kind is DatasetKind.PROMPTS:
            kind = DatasetKind.PROMPTS
        dataset = rows.dataset(reader := rows.reader(tokenizer), kind)
        evaluator = Evaluator(
            dataset,
            reader.tokenizer,
            self._objective(config, dataset, reader.tokenizer, reader.loss),
        )
        of_pairs = None
        if dataset.total("formats").keys() == {PAIR.name} or (
            recipe and not rows.file and recipe.task.dataset_kind is DatasetKind.PAIRS
        ):
            with only_warnings():
                of_pairs = Evaluator(
                    rows.dataset(reader, DatasetKind.PAIRS), reader.tokenizer, Simpo(1, 0)
                )
        if self.settings.metrics:
            evaluator = evaluator.answering(self.settings)
        candidate = Candidate(name, config, load, files, evaluator, of_pairs)
        for metric in (x for x in self.required if x not in ("eval_loss", *candidate.metrics)):
            known = [*candidate.metrics, *BUILT_IN_METRICS, "file.py:function"]
            raise InputError(f"‹metric› cannot be '{metric}' here; {suggestion(metric, known)}")
        return candidate

    def _objective(
        self, config: DecoderConfig, dataset: Dataset, tokenizer: ExampleTokenizer, loss: str
    ) -> Objective:
        if (recipe := self.rows.recipe) and dataset.sources[0].kind is DatasetKind.PROMPTS:
            section = recipe.eval.model_copy(update={"limit": self.settings.limit})
            inputs = TaskInputs(
                recipe.model_copy(update={"eval": section}), config, [dataset], tokenizer, 0
            )
            return recipe.task.objective(inputs)
        if (labels := config.labels) is None:
            return Sft()
        if labels.problem is Problem.VALUE:
            return Regress(labels, loss)
        objective = classification(labels, [dataset])
        if first_index_label(labels, [dataset]):
            classes = describe_labels(labels)
            warn(f"numbers are taken as class indices, where the model predicts {classes}")
        return objective

    def _refuse_text_options(self, name: str) -> None:
        settings, reason = self.settings, "here, as this model predicts labels"
        if any(metric.name in BUILT_IN_METRICS for metric in settings.metrics):
            problem = "‹generate› has no effect, as this model predicts labels"
            raise InputError(f"{problem}, and nor has a ‹metric› of text", name)
        refuse_given(reason, system=self.rows.system, chat_template=self.rows.chat_template)
        refuse_given(reason, max_new_tokens=settings.max_new_tokens, limit=settings.limit)


def _reference(metric: str) -> str:
    try:
        reference = metric_reference(metric)
    except ValueError as error:
        raise InputError(f"‹metric› {error}") from None
    return (
        reference if reference in BUILT_IN_METRICS else str(Path(reference).expanduser().resolve())
    )


def _pattern(text: str | None) -> str | None:
    try:
        return None if text is None else with_group(text)
    except ValueError as error:
        raise InputError(f"‹extract› {error}") from None


def _exponential(loss: Statistic) -> Statistic:
    def of(counts: HostArray) -> float:
        return math.inf if (value := loss.of(counts)) > LARGEST_EXPONENT else math.exp(value)

    return Statistic(loss.rows, of)
