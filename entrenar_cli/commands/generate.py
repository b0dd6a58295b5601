"""entrenar generate."""

import json
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from engine.backends.protocol import Backend
from engine.data.encoding import Encoder, Question
from engine.data.examples import Example
from engine.data.recognising import Recogniser
from engine.data.rows import Completion, Row
from engine.data.shapes import Wanted
from engine.data.sources import matching_paths
from engine.data.template_edits import with_system
from engine.data.values import LONGEST_ROW, Fields, checked_text
from engine.errors import InputError
from engine.models.decoder import LanguageModel
from engine.models.generation import NewToken, Sampling, generate
from engine.models.opening import Runnable, open_runnable
from engine.runtime.devices import open_device
from engine.runtime.program import Arena
from engine.train.predicting import predict
from entrenar_cli.choices import DataFlags
from entrenar_cli.out_of_memory import SHORTER_ANSWERS, advising, flag_remedies
from entrenar_cli.outputs import check_file
from entrenar_cli.progress import progress
from entrenar_cli.reading import Reading
from entrenar_cli.row_files import check_suffix, write_rows
from entrenar_cli.terminal import Terminal, counted, one_line, plain

ANSWER_FIELDS = ("generated", "finish_reason")  # a prediction has only the first
INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class Answer(NamedTuple):
    text: str
    finish_reason: Literal["stop", "length"]


class Request(NamedTuple):
    model: str
    base: str | None
    device: str
    precision: str
    system: str | None
    raw: bool
    max_new_tokens: int
    temperature: float
    seed: int | None
    data_flags: DataFlags
    sampling_flags: list[str]  # that were given, and so must take effect

    def open(self) -> Runnable:
        checkpoint = open_runnable(self.model, self.base)
        if checkpoint.config.labels and self.sampling_flags:
            flag = self.sampling_flags[0]
            raise InputError(f"{flag} has no effect, as this model predicts labels", self.model)
        return checkpoint

    @contextmanager
    def loaded(self, checkpoint: Runnable, backend: Backend) -> Iterator[LanguageModel]:
        """Running out of memory within it names the flags that would help."""
        answering = [] if checkpoint.config.labels else [SHORTER_ANSWERS]
        with advising(flag_remedies(backend, self.precision, *answering)):
            dtype = backend.precision(self.precision, checkpoint.config.overflows_fp16)
            yield checkpoint.load(backend, dtype)

    def reading(self, encoder: Encoder, data: Path | None, terminal: Terminal) -> Reading:
        """An empty --system leaves out the prompt that the model was trained with."""
        if self.system == "" and (template := encoder.saved.template):
            saved = encoder.saved.with_template(with_system(template, None))
            encoder = replace(encoder, saved=saved)
        reading = Reading.of(self.model, encoder, data, self.data_flags)
        if self.system is not None or self.raw:
            return replace(reading, system=checked_text(self.system or "", "--system") or None)
        if reading.system:
            terminal.say("the run's system prompt is used, where there is no other")
        return reading

    def question(self, row: Row, encoder: Encoder) -> Question:
        if self.raw and not isinstance(row, Completion):
            raise InputError("--raw needs rows whose prompt is a string")
        return encoder.question(row, raw=self.raw)

    def sampling(self, encoder: Encoder) -> Sampling:
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return Sampling(self.max_new_tokens, encoder.stop_ids(), self.temperature, seed)


def answer_prompt(request: Request, prompt: str, terminal: Terminal) -> None:
    prompt = _standard_input() if prompt == "-" else prompt
    backend, checkpoint = open_device(request.device), request.open()
    reading = request.reading(checkpoint.encoder(), None, terminal)
    if checkpoint.config.labels:
        example = _text(Recogniser(wanted=Wanted.TEXTS)({"text": prompt}), reading.encoder)
        with request.loaded(checkpoint, backend) as model:
            (fields,), rate = _predict_all(model, backend, [example], Terminal(quiet=True))
        text = _spelt(fields["label"])
        return terminal.result({"text": text, **fields, "tokens_per_second": rate}, one_line(text))
    encoder, recognise = reading.encoder, Recogniser(system=reading.system, wanted=Wanted.QUESTIONS)
    question = request.question(recognise({"prompt": prompt}), encoder)
    sampling = request.sampling(encoder)
    with request.loaded(checkpoint, backend) as model:
        _stream(generate(model, backend, [question.ids], sampling), question, encoder, terminal)


def _standard_input() -> str:
    """Read a prompt from standard input, without the line break that ends it."""
    try:
        text = sys.stdin.read(LONGEST_ROW + 1) if sys.stdin else ""
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not {error.encoding} text") from None
    if not text.strip() or len(text) > LONGEST_ROW:
        raise InputError(f"standard input must hold a prompt of 1 to {LONGEST_ROW:,} characters")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")


def _stream(
    events: Iterator[NewToken], question: Question, encoder: Encoder, terminal: Terminal
) -> None:
    ids: list[int] = []
    text, started, produced = "", time.perf_counter(), 0
    for event in events:
        produced += 1
        if not event.stop:
            ids.append(event.token)
        shown, text = text, encoder.continuation(question.ids, ids)
        text = text if event.last else text.rstrip(INCOMPLETE)
        if not terminal.as_json:
            # A pipe gets the model's exact text; a terminal must not obey it.
            new = text[len(shown) :]
            print(plain(new) if sys.stdout.isatty() else new, end="\n" * event.last, flush=True)
    rate = produced / (time.perf_counter() - started)
    terminal.say(f"{counted(produced, 'token')}, {rate:.1f} a second")
    answer = Answer(text, "length" if len(ids) == produced else "stop")
    terminal.result({**answer._asdict(), "tokens_per_second": rate}, "")


def answer_file(
    request: Request, data: Path, output: Path, overwrite: bool, terminal: Terminal
) -> None:
    check_suffix(output)
    backend, checkpoint = open_device(request.device), request.open()
    check_file(output, [*matching_paths(str(data)), *checkpoint.files()], overwrite)
    reading = request.reading(checkpoint.encoder(), data, terminal)
    encoder, labels = reading.encoder, checkpoint.config.labels
    added = ANSWER_FIELDS[:1] if labels else ANSWER_FIELDS

    def convert(fields: Fields, row: Row) -> tuple[Fields, Any]:
        if taken := next((name for name in added if name in fields), None):
            raise InputError(f"the row already has the field '{taken}', where its answer would go")
        return fields, _text(row, encoder) if labels else request.question(row, encoder)

    found = reading.rows(data, convert, Wanted.TEXTS if labels else Wanted.QUESTIONS)
    rows, questions = zip(*found, strict=True)
    answers: Sequence[tuple[Any, ...]]
    with request.loaded(checkpoint, backend) as model:
        if labels:
            predictions, rate = _predict_all(model, backend, questions, terminal)
            answers = [(prediction["label"],) for prediction in predictions]
        else:
            answers, rate = answer_all(
                model, backend, encoder, questions, request.sampling(encoder), terminal
            )
            note_cut_answers(answers, terminal)
    pairs = zip(rows, answers, strict=True)
    write_rows(output, [row | dict(zip(added, answer, strict=True)) for row, answer in pairs])
    fields = {"rows": len(rows), "output": str(output), "tokens_per_second": rate}
    terminal.result(fields, f"Answered {counted(len(rows), 'row')} into {output}")


def _text(row: Row, encoder: Encoder) -> Example:
    if len(example := encoder.example(row)) > encoder.context:
        raise InputError(
            f"the text has {len(example):,} tokens; this model takes {encoder.context:,}"
        )
    return example


def _predict_all(
    model: LanguageModel, backend: Backend, texts: Sequence[Example], terminal: Terminal
) -> tuple[list[dict[str, Any]], float]:
    """With the tokens read a second."""
    started, predictions = time.perf_counter(), []
    with progress(terminal, "row", len(texts)) as advance:
        for prediction in predict(model, backend, texts):
            predictions.append(prediction)
            advance(1)
    return predictions, sum(map(len, texts)) / (time.perf_counter() - started)


def _spelt(label: str | list[str] | float) -> str:
    if isinstance(label, float):
        return f"{label:.6g}"
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def answer_all(
    model: LanguageModel,
    backend: Backend,
    encoder: Encoder,
    questions: Sequence[Question],
    sampling: Sampling,
    terminal: Terminal,
    idle: Arena | None = None,
) -> tuple[list[Answer], float]:
    """The answers, and the tokens generated a second."""
    events = generate(model, backend, [question.ids for question in questions], sampling, idle)
    answers: list[list[int]] = [[] for _ in questions]
    started, produced, stopped = time.perf_counter(), 0, set()
    with progress(terminal, "answer", len(questions)) as advance:
        for event in events:
            produced += 1
            if event.stop:
                stopped.add(event.prompt)
            else:
                answers[event.prompt].append(event.token)
            if event.last:
                advance(1)
    finished = [
        Answer(encoder.continuation(question.ids, ids), "stop" if number in stopped else "length")
        for number, (question, ids) in enumerate(zip(questions, answers, strict=True))
    ]
    return finished, produced / (time.perf_counter() - started)


def note_cut_answers(answers: Sequence[Answer], terminal: Terminal) -> None:
    if cut := sum(answer.finish_reason == "length" for answer in answers):
        limits = "--max-new-tokens or the model's context"
        terminal.say(f"{limits} cut {cut:,} of {counted(len(answers), 'answer')} short")
