"""A model that `eval` or `compare` is to score, with the rows as it reads them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from engine.backends.protocol import Backend
from engine.data.dataset import Dataset
from engine.data.formats.row_formats import PAIR, DatasetKind
from engine.data.labels import Problem
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError, RunError, suggestion
from engine.events import only_warnings, warn
from engine.graph.dtypes import DType, HostArray
from engine.models.config import ModelConfig
from engine.models.language_model import LanguageModel
from engine.train.objectives.base import Objective, column
from engine.train.objectives.embed import Embed
from engine.train.objectives.regress import Regress
from engine.train.objectives.reward import BradleyTerry
from engine.train.objectives.sft import Sft
from engine.train.objectives.simpo import Simpo
from engine.train.statistics import Statistic, mean
from entrenar.api.arguments import refuse_given
from entrenar.api.eval_options import EvalRequest
from entrenar.data.labels import classification, describe_labels, first_index_label
from entrenar.data_reader import DataReader
from entrenar.evaluation.evaluator import Evaluation, Evaluator, LoadedModel
from entrenar.generation import report_cut_answers
from entrenar.job.evaluators import prediction_kind
from entrenar.metrics import BUILT_IN_METRICS
from entrenar.tasks.base import Task, TaskInputs
from entrenar.tasks.embed import EmbedTask
from entrenar.tasks.kto import KtoTask, refuse_metrics_of_answers
from entrenar.tasks.reward import RewardTask

PER_TOKEN = ("loss", "perplexity", "token_accuracy")
METRICS = {  # that need no answers
    DatasetKind.EVALUATION: PER_TOKEN,
    DatasetKind.CLASSES: ("loss", "accuracy", "macro_f1", "matthews"),
    DatasetKind.VALUES: ("loss", "mae", "pearson", "spearman"),
    DatasetKind.EMBEDDING: ("loss",),
}
LARGEST_EXPONENT = 700


class OpenedModel(NamedTuple):
    """A model whose weights are not yet loaded."""

    name: str
    config: ModelConfig
    tokenizer: ExampleTokenizer
    load: Callable[[Backend, DType], LanguageModel]
    files: Sequence[Path] = ()


class Candidate(NamedTuple):
    """A model to score, whose rows are read and checked."""

    model: OpenedModel
    evaluator: Evaluator
    of_pairs: Evaluator | None  # for preference pairs, whose chosen answers `evaluator` has
    task: Task | None  # whose own metrics are measured

    @classmethod
    def of(cls, model: OpenedModel, request: EvalRequest) -> Self:
        rows, kind = request.rows, prediction_kind(model.config)
        if model.config.sentence and request.settings.metrics:
            raise InputError("this model gives vectors, and no answers for a ‹metric›", model.name)
        if not model.config.has_lm_head:
            result = "predicts labels" if model.config.labels else "gives vectors"
            _refuse_options_of_text(request, model.name, result)
        task = rows.scoring_task(model.config, reader := rows.reader(model.tokenizer))
        dataset = rows.dataset(reader, task.dataset_kind if task else kind)
        if task:
            objective = _task_objective(task, model.config, dataset, reader, request)
        else:
            objective = _objective(model.config, dataset, reader, request)
        evaluator, of_pairs = Evaluator(dataset, reader.tokenizer, objective), None
        if request.settings.metrics:
            evaluator = evaluator.answering(request.settings)
        if not task and (dataset.total("formats").keys() == {PAIR.name} or rows.are_pairs):
            with only_warnings():
                pairs = rows.dataset(reader, DatasetKind.PAIRS)
            of_pairs = Evaluator(pairs, reader.tokenizer, Simpo(1, 0))
        candidate = cls(model, evaluator, of_pairs, task)
        _check_names(candidate.metrics, request.other_metrics)
        return candidate

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics that scoring it gives."""
        of_answers = (metric.name for metric in self.evaluator.settings.metrics)
        of_pairs = ["preference_accuracy"] if self.of_pairs else []
        objective, kind = self.evaluator.objective, self.evaluator.dataset.sources[0].kind
        of_vectors = objective.metrics if isinstance(objective, Embed) else ()
        own = [x.removeprefix("eval_") for x in self.task.metrics] if self.task else METRICS[kind]
        return [*own, *of_vectors, *of_pairs, *of_answers]

    def has_tokens_of(self, other: "Candidate") -> bool:
        """Whether its metrics of tokens, if it has any, are over the same tokens as another's."""
        ours, theirs = self.evaluator.dataset, other.evaluator.dataset
        return "perplexity" not in self.metrics or ours.trains_same_tokens(theirs)

    def evaluate(self, loaded: LoadedModel) -> Evaluation:
        """Return the loaded model's evaluation. What a run calls `eval_loss` is its `loss`."""
        unanswered = self.evaluator.forward(loaded)
        if not math.isfinite(loss := sum(result.get("loss", 0) for result in unanswered)):
            causes = "the model's weights are damaged, or it overflows fp16"
            raise RunError(f"the loss is {loss}; {causes}", self.name)
        results, statistics = self.evaluator.score(self.evaluator.with_answers(unanswered, loaded))
        report_cut_answers([x["finish_reason"] for x in results if "finish_reason" in x])
        if "eval_loss" in statistics:
            statistics["loss"] = statistics["eval_loss"]
        if "perplexity" in self.metrics:
            accuracies, tokens = column(results, "token_accuracy"), column(results, "tokens")
            statistics["perplexity"] = _exponential(statistics["loss"])
            statistics["token_accuracy"] = mean(accuracies, tokens)
        if self.of_pairs:
            for result, pair in zip(results, self.of_pairs.forward(loaded), strict=True):
                result["preference_accuracy"] = pair["reward_accuracy"]
            statistics["preference_accuracy"] = mean(column(results, "preference_accuracy"))
        return Evaluation(results, {name: statistics[name] for name in self.metrics})


def _task_objective(
    task: Task, config: ModelConfig, dataset: Dataset, reader: DataReader, request: EvalRequest
) -> Objective:
    if isinstance(task, RewardTask):  # which needs no recipe
        if request.settings.metrics:
            raise InputError("this model gives rewards, and no answers for a ‹metric›")
        return BradleyTerry(task.center)
    if isinstance(task, KtoTask):
        refuse_metrics_of_answers(x.name for x in request.settings.metrics)
    assert request.rows.loaded is not None
    recipe = request.rows.loaded.recipe
    section = recipe.eval.model_copy(update={"limit": request.settings.limit})
    recipe = recipe.model_copy(update={"eval": section})
    objective = task.objective(TaskInputs(recipe, config, [dataset], reader.tokenizer, 0))
    for model in objective.frozen_models:
        model.download()
    return objective


def _objective(
    config: ModelConfig, dataset: Dataset, reader: DataReader, request: EvalRequest
) -> Objective:
    if config.sentence:
        return _embedding_objective(config, dataset, request)
    if (labels := config.labels) is None:
        return Sft()
    if labels.problem is Problem.VALUE:
        return Regress(labels, reader.loss)
    objective = classification(labels, [dataset])
    if first_index_label(labels, [dataset]):
        classes = describe_labels(labels)
        warn(f"numbers are taken as class indices, where the model predicts {classes}")
    return objective


def _embedding_objective(config: ModelConfig, dataset: Dataset, request: EvalRequest) -> Embed:
    """Return the objective of the recipe that applies, or else one that suits the rows."""
    recipe = request.rows.recipe
    if recipe and isinstance(recipe.task, EmbedTask):
        return recipe.task.objective_for(config, [dataset])
    task = EmbedTask(max_score=max([1, *(row.metadata or 0 for row in dataset.examples)]))
    return task.objective_for(config, [dataset])


def _refuse_options_of_text(request: EvalRequest, name: str, result: str) -> None:
    rows, settings, reason = request.rows, request.settings, f"here, as this model {result}"
    if any(metric.name in BUILT_IN_METRICS for metric in settings.metrics):
        problem = "‹generate› has no effect, as this model predicts labels"
        raise InputError(f"{problem}, and nor has a ‹metric› of text", name)
    refuse_given(reason, system=rows.system, chat_template=rows.chat_template)
    refuse_given(reason, max_new_tokens=settings.max_new_tokens, limit=settings.limit)


def _check_names(measured: Sequence[str], named: Sequence[str]) -> None:
    if twice := [name for name in measured if measured.count(name) > 1]:
        raise InputError(f"‹metric›: there is a metric {twice[0]} already")
    if unknown := [name for name in named if name not in ("eval_loss", *measured)]:
        hint = suggestion(unknown[0], [*measured, *BUILT_IN_METRICS, "file.py:function"])
        raise InputError(f"‹metric› cannot be '{unknown[0]}' here; {hint}")


def _exponential(loss: Statistic) -> Statistic:
    def of(counts: HostArray) -> float:
        return math.inf if (value := loss.of(counts)) > LARGEST_EXPONENT else math.exp(value)

    return Statistic(loss.rows, of)
