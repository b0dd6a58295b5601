"""entrenar eval."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from engine.data.encoding import Question
from engine.data.examples import Example
from engine.data.labels import Labels, Problem
from engine.data.rows import Row
from engine.data.shapes import PAIR, Wanted
from engine.data.values import Fields
from engine.errors import InputError, RunError, placed
from engine.models.generation import Sampling
from engine.models.opening import open_runnable
from engine.runtime.devices import open_device
from engine.train.forward import ForwardPass
from engine.train.matching import enough_new_tokens, extracted, share_matching, with_group
from engine.train.objectives.base import Objective
from engine.train.objectives.sft import Sft
from engine.train.objectives.simpo import Simpo
from entrenar_cli.choices import DataFlags
from entrenar_cli.commands.generate import answer_all, note_cut_answers
from entrenar_cli.labelling import described, first_by_place, prediction
from entrenar_cli.out_of_memory import SHORTER_ANSWERS, advising, flag_remedies
from entrenar_cli.progress import progress
from entrenar_cli.reading import Reading
from entrenar_cli.terminal import Terminal


class ExactMatch(NamedTuple):
    extract: str | None
    max_new_tokens: int | None  # None: enough for the references
    limit: int | None


def run(
    name: str,
    base: str | None,
    data: Path,
    data_flags: DataFlags,
    exact_match: ExactMatch | None,
    device: str,
    precision: str,
    terminal: Terminal,
) -> None:
    pattern = _pattern(exact_match.extract) if exact_match else None
    backend, checkpoint = open_device(device), open_runnable(name, base)
    reading = Reading.of(name, checkpoint.encoder(), data, data_flags)
    encoder, labels = reading.encoder, checkpoint.config.labels
    if labels and exact_match:
        raise InputError("--generate has no effect, as this model predicts labels", name)
    dataset = reading.dataset(data, terminal, _wanted(labels))
    objective = prediction(labels, [dataset], reading.loss) if labels else Sft()
    if labels and first_by_place(labels, [dataset]):
        terminal.warn(
            f"numbers are taken as places from 0, where the model predicts {described(labels)}"
        )
    questions = _questions(data, reading, pattern)[: exact_match.limit] if exact_match else []

    def measured(objective: Objective, rows: Sequence[Example]) -> dict[str, float]:
        with progress(terminal, "row", len(rows)) as advance:
            return objective.measure(
                ForwardPass.alone(objective, model, rows, backend), rows, advance
            )

    answering = [SHORTER_ANSWERS] if exact_match else []
    with advising(flag_remedies(backend, precision, *answering, "shorter rows in --data")):
        dtype = backend.precision(precision, checkpoint.config.overflows_fp16)
        model = checkpoint.load(backend, dtype)
        fields = measured(objective, dataset.examples)
        if not math.isfinite(loss := fields["loss"]):
            raise RunError(
                f"the loss is {loss}; the model's weights are damaged, or it overflows fp16", name
            )
        if not labels:
            fields = {
                "loss": loss,
                "perplexity": math.inf if loss > 700 else math.exp(loss),
            } | fields
        if dataset.total("shapes").keys() == {PAIR.name}:
            pairs = reading.dataset(data, Terminal(quiet=True), Wanted.PAIRS).examples
            fields["preference_accuracy"] = measured(Simpo(1, 0), pairs)["reward_accuracy"]
        if exact_match:
            tokens = exact_match.max_new_tokens or enough_new_tokens(questions, encoder)
            sampling = Sampling(tokens, encoder.stop_ids())
            answers, _ = answer_all(model, backend, encoder, questions, sampling, terminal)
            note_cut_answers(answers, terminal)
            fields["exact_match"] = share_matching([x.text for x in answers], questions, pattern)
    width = max(15, *map(len, fields))
    terminal.result(
        fields, "\n".join(f"{key:<{width}} {value:.4f}" for key, value in fields.items())
    )


def _wanted(labels: Labels | None) -> Wanted:
    if labels is None:
        return Wanted.MEASURES
    return Wanted.VALUES if labels.problem is Problem.VALUE else Wanted.CLASSES


def _pattern(text: str | None) -> str | None:
    try:
        return None if text is None else with_group(text)
    except ValueError as error:
        raise InputError(f"--extract {error}") from None


def _questions(data: Path, reading: Reading, pattern: str | None) -> list[Question]:
    def convert(fields: Fields, row: Row) -> Question:
        question = reading.encoder.question(row)
        if question.answer is None:
            raise InputError("--generate needs rows that end in an answer to a prompt")
        answer = reading.encoder.as_taught(row) or question.answer
        with placed(data):  # so that a pattern that is too slow is not tried on every row
            compared = extracted(answer, pattern)
        if compared is None:
            raise InputError("--extract finds nothing in this row's answer")
        return question._replace(answer=answer)

    return reading.rows(data, convert)
