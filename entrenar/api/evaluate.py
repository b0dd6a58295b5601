"""`entrenar.evaluate`: a model's loss, accuracy and exact match on some data."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from engine import events
from engine.backends.protocol import Backend
from engine.data.dataset import Dataset
from engine.data.examples import Example
from engine.data.formats.row_formats import PAIR, DatasetKind
from engine.data.labels import Labels, Problem
from engine.data.rows import Row
from engine.data.tokenization.example_tokenizer import Question
from engine.data.values import Fields
from engine.errors import InputError, RunError, placed
from engine.generation.sampling import SamplingParams
from engine.models.decoder import LanguageModel
from engine.models.runnable import open_runnable
from engine.runtime.devices import open_device
from engine.train.exact_match import enough_new_tokens, extracted, share_matching, with_group
from engine.train.forward import ForwardPass
from engine.train.objectives.base import Objective
from engine.train.objectives.regress import Regress
from engine.train.objectives.sft import Sft
from engine.train.objectives.simpo import Simpo
from entrenar.api.arguments import refuse_given, require_choice, require_integers
from entrenar.api.call import StrPath, api_call, releases_memory
from entrenar.choices import ComputeType
from entrenar.data.in_memory import Data, as_file
from entrenar.data.labels import classification, describe_labels, first_index_label
from entrenar.data_reader import Columns, DataReader
from entrenar.generation import answer_all, report_cut_answers
from entrenar.out_of_memory import SHORTER_ANSWERS, argument_remedies, suggesting_on_oom
from entrenar.results import Result


@releases_memory
def evaluate(
    model: StrPath,
    data: Data,
    *,
    column: Columns = None,
    encoding: str | None = None,
    generate: bool = False,
    extract: str | None = None,
    max_new_tokens: int | None = None,
    limit: int | None = None,
    base: StrPath | None = None,
    device: str = "auto",
    precision: str = "auto",
    on_event: events.Listener | None = None,
    progress: bool = False,
) -> Result:
    """Return a model's loss, perplexity and accuracy, or a classifier's scores, on a file or rows.

    `generate` adds the exact match of greedy answers to the first `limit` rows, comparing only the
    first group of the pattern `extract`.
    """
    with api_call(on_event, progress):
        if not generate:
            reason = "without ‹generate›"
            refuse_given(reason, extract=extract, max_new_tokens=max_new_tokens, limit=limit)
        require_integers(1, max_new_tokens=max_new_tokens, limit=limit)
        precision, pattern = require_choice("precision", precision, ComputeType), _pattern(extract)
        name, file, backend = (
            os.fspath(model),
            as_file(data, "data"),
            open_device(str(device).lower()),
        )
        pretrained = open_runnable(name, os.fspath(base) if base else None)
        reader = DataReader.of(name, pretrained, file).with_options(column, encoding)
        tokenizer, labels = reader.tokenizer, pretrained.config.labels
        if labels and generate:
            raise InputError("‹generate› has no effect, as this model predicts labels", name)
        dataset = reader.dataset(file, _dataset_kind(labels))
        objective = _objective(labels, dataset, reader.loss)
        questions = _questions(file, reader, pattern)[:limit] if generate else []
        own = [*[SHORTER_ANSWERS] * generate, "shorter rows in ‹data›"]
        with suggesting_on_oom(argument_remedies(backend, precision, *own)):
            dtype = backend.precision(precision, pretrained.config.overflows_fp16)
            network = pretrained.load(backend, dtype)
            fields = _measure(objective, network, dataset.examples, backend)
            if not math.isfinite(loss := fields["loss"]):
                causes = "the model's weights are damaged, or it overflows fp16"
                raise RunError(f"the loss is {loss}; {causes}", name)
            if not labels:
                perplexity = math.inf if loss > 700 else math.exp(loss)
                fields = {"loss": loss, "perplexity": perplexity} | fields
            if dataset.total("formats").keys() == {PAIR.name}:
                with events.only_warnings():
                    pairs = reader.dataset(file, DatasetKind.PAIRS).examples
                scores = _measure(Simpo(1, 0), network, pairs, backend)
                fields["preference_accuracy"] = scores["reward_accuracy"]
            if generate:
                tokens = max_new_tokens or enough_new_tokens(questions, tokenizer)
                sampling = SamplingParams(tokens, tokenizer.stop_ids())
                answers, _ = answer_all(network, backend, tokenizer, questions, sampling)
                report_cut_answers(answers)
                texts = [answer.text for answer in answers]
                fields["exact_match"] = share_matching(texts, questions, pattern)
    width = max(15, *map(len, fields))
    return Result(fields, "\n".join(f"{key:<{width}} {x:.4f}" for key, x in fields.items()))


def _objective(labels: Labels | None, dataset: Dataset, loss: str) -> Objective:
    if labels is None:
        return Sft()
    if labels.problem is Problem.VALUE:
        return Regress(labels, loss)
    objective = classification(labels, [dataset])
    if first_index_label(labels, [dataset]):
        classes = describe_labels(labels)
        events.warn(f"numbers are taken as class indices, where the model predicts {classes}")
    return objective


def _measure(
    objective: Objective, model: LanguageModel, rows: Sequence[Example], backend: Backend
) -> dict[str, float]:
    with events.progress("row", len(rows)) as advance:
        forward = ForwardPass.standalone(objective, model, rows, backend)
        return objective.measure(forward, rows, advance)


def _dataset_kind(labels: Labels | None) -> DatasetKind:
    if labels is None:
        return DatasetKind.EVALUATION
    return DatasetKind.VALUES if labels.problem is Problem.VALUE else DatasetKind.CLASSES


def _pattern(text: str | None) -> str | None:
    try:
        return None if text is None else with_group(text)
    except ValueError as error:
        raise InputError(f"‹extract› {error}") from None


def _questions(data: Path, reader: DataReader, pattern: str | None) -> list[Question]:
    def convert(fields: Fields, row: Row) -> Question:
        question = reader.tokenizer.question(row)
        if question.answer is None:
            raise InputError("‹generate› needs rows that end in an answer to a prompt")
        answer = reader.tokenizer.trained_answer(row) or question.answer
        with placed(data):  # so that a pattern that is too slow is not tried on every row
            compared = extracted(answer, pattern)
        if compared is None:
            raise InputError("‹extract› finds nothing in this row's answer")
        return question._replace(answer=answer)

    return reader.rows(data, convert, DatasetKind.GENERATION)
