"""Running a model on held-out rows, and computing their metrics."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import NamedTuple, Self

from engine.backends.protocol import Backend
from engine.data.dataset import Dataset
from engine.data.tokenization.example_tokenizer import ExampleTokenizer, Question
from engine.errors import InputError, RunError
from engine.events import only_warnings, progress
from engine.generation.sampling import SamplingParams
from engine.models.language_model import LanguageModel
from engine.train.exact_match import enough_new_tokens
from engine.train.executor import Executor
from engine.train.forward import Standalone
from engine.train.objectives.base import InferenceContext, Objective, RowResult, Scores
from engine.train.statistics import Difference, Statistic, paired_difference
from entrenar.evaluation.answer_metrics import AnswerMetric
from entrenar.evaluation.questions import AskedRow, asked_rows
from entrenar.generation import Answer, answer_all
from entrenar.metrics import TOOL_CALL_MATCH

SAMPLES = 4  # rows that are answered only to be shown
SAMPLE_TOKENS = range(16, 128)  # within it, a sample may be twice as long as the longest expected


class LoadedModel(NamedTuple):
    """A model on a device. One that is in training has the `executor` whose memory it uses."""

    network: LanguageModel
    backend: Backend
    executor: Executor | None = None


@dataclass(frozen=True)
class AnswerSettings:
    """How rows are answered, and the metrics of those answers."""

    metrics: Sequence[AnswerMetric] = ()
    limit: int | None = None  # rows
    max_new_tokens: int | None = None  # None: the references decide
    share_prefixes: bool = True


class Evaluation(NamedTuple):
    """A model's result on each of some rows, and the metrics of them all."""

    results: Sequence[RowResult]
    statistics: dict[str, Statistic]

    @property
    def scores(self) -> Scores:
        return {name: statistic.value for name, statistic in self.statistics.items()}

    def differences(self, other: Self) -> dict[str, Difference]:
        """Return its metrics minus those of another model on the same rows."""
        names = [x for x in self.statistics if x in other.statistics and "/" not in x]
        return {x: paired_difference(self.statistics[x], other.statistics[x]) for x in names}


@dataclass(frozen=True)
class Evaluator:
    """Some held-out rows, tokenized for one model, with what is to be measured on them."""

    dataset: Dataset
    tokenizer: ExampleTokenizer
    objective: Objective
    asked: Sequence[AskedRow] = ()  # the first rows, which are answered
    settings: AnswerSettings = AnswerSettings()
    are_samples: bool = False  # the answers are only to be shown

    def answering(self, settings: AnswerSettings) -> Self:
        """Return an evaluator that also answers the rows, once its metrics have checked them."""
        records = self.dataset.records(self.tokenizer, settings.limit)
        every_call = any(metric.name == TOOL_CALL_MATCH for metric in settings.metrics)
        asked = asked_rows(records, self.tokenizer, every_call)
        for metric in settings.metrics:
            metric.check(asked)
        if (questions := _questions(asked)) and settings.max_new_tokens is None:
            tokens = enough_new_tokens(questions, self.tokenizer)
            settings = replace(settings, max_new_tokens=tokens)
        return replace(self, asked=asked, settings=settings)

    def with_samples(self, settings: AnswerSettings) -> Self:
        """Return an evaluator that also answers a few rows briefly, if they have prompts."""
        with suppress(InputError):
            asked = self.answering(replace(settings, limit=SAMPLES)).asked
            lengths = (len(self.tokenizer.raw.encode(x.answer or "")[0]) for x in _questions(asked))
            tokens = min(max(2 * max(lengths, default=0), SAMPLE_TOKENS.start), SAMPLE_TOKENS.stop)
            settings = replace(settings, max_new_tokens=tokens)
            return replace(self, asked=asked, settings=settings, are_samples=True)
        return self

    @property
    def questions(self) -> list[Question]:
        return _questions(self.asked)

    def with_reference(self, start: LoadedModel) -> Self:
        """Return the evaluator that has all it needs from the starting model, as DPO's does."""
        objective = self.objective.for_evaluation(self._context(start), self.dataset.examples)
        return replace(self, objective=objective)

    def __call__(self, model: LoadedModel, step: int = 0) -> Evaluation:
        return self.score(self.with_answers(self.forward(model, step), model))

    def forward(self, model: LoadedModel, step: int = 0) -> list[RowResult]:
        """Return the objective's result for each row. All ranks call it alike."""
        with progress("row", len(rows := self.dataset.examples)) as advance:
            return self.objective.evaluate(self._context(model), rows, step, advance)

    def with_answers(self, results: Sequence[RowResult], model: LoadedModel) -> list[RowResult]:
        """Return the results with the model's greedy answers. All ranks call it alike."""
        answers, added = iter(self._answers(model) if self.questions else ()), []
        for row in self.asked:
            if own := list(islice(answers, len(row.turns))):
                added.append(_answered(row, own))
        return [{**x, **y} for x, y in zip_longest(results, added, fillvalue=RowResult())]

    def score(self, results: Sequence[RowResult]) -> Evaluation:
        """Return the metrics of some results, leaving out those of answers that they lack."""
        results = list(map(dict, results))
        statistics = self.objective.statistics(results)
        if self.has_answers(results):
            for metric in self.settings.metrics:
                statistics[metric.name] = metric.score(self.asked, results[: len(self.asked)])
        return Evaluation(results, statistics)

    def note_on_limit(self) -> list[str]:
        """Return a line that says so if only some of the rows are answered for the metrics."""
        names = ", ".join(metric.name for metric in self.settings.metrics)
        if not names or len(self.asked) == len(self.dataset.examples):
            return []
        return [f"Only the first {len(self.asked):,} of the rows count for {names}."]

    def has_answers(self, results: Sequence[RowResult]) -> bool:
        return not self.questions or "finish_reason" in results[0]

    def _context(self, model: LoadedModel) -> InferenceContext:
        rows = self.dataset.examples
        return model.executor or Standalone(self.objective, model.network, rows, model.backend)

    def _answers(self, model: LoadedModel) -> list[Answer]:
        group, questions = self._context(model).group, self.questions
        group.barrier()  # or rank 0, if it is saving, would begin when the others have done
        if not self.are_samples:
            own = self._generate(questions[group.local_slice(len(questions))], model)
            return list(chain(*group.all_gather_object(own)))
        samples = []
        with only_warnings(), suppress(RunError):  # output that is not finite costs only these
            samples = self._generate(questions if group.is_main else [], model)
        return group.broadcast_object(lambda: samples)

    def _generate(self, questions: Sequence[Question], model: LoadedModel) -> list[Answer]:
        if not questions:
            return []
        settings, tokenizer, (network, backend, executor) = self.settings, self.tokenizer, model
        tokens, shares = settings.max_new_tokens or 0, settings.share_prefixes
        sampling = SamplingParams(tokens, tokenizer.stop_ids(), share_prefixes=shares)
        arena = executor.arena if executor else None
        return answer_all(network, backend, tokenizer, questions, sampling, arena)[0]


def _answered(row: AskedRow, answers: Sequence[Answer]) -> RowResult:
    *earlier, (text, reason) = answers
    result: RowResult = {"reference": row.reference, "generated": text, "finish_reason": reason}
    return result | ({"earlier_turns": [answer.text for answer in earlier]} if earlier else {})


def _questions(rows: Sequence[AskedRow]) -> list[Question]:
    return [turn.question for row in rows for turn in row.turns]
