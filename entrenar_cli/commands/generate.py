"""entrenar generate."""

import json
import secrets
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from engine.backends.protocol import Backend
from engine.data.encoding import Encoder, Question
from engine.data.messages import checked_text
from engine.data.records import Fields
from engine.data.rows import Completion, Recogniser, Row
from engine.data.sources import matching_paths
from engine.errors import InputError
from engine.formats.files import written_aside
from engine.models.decoder import LanguageModel
from engine.models.generation import Sampling, generate
from engine.models.opening import open_runnable
from engine.runtime.devices import open_device
from engine.runtime.program import Arena
from entrenar_cli.outputs import check_file
from entrenar_cli.progress import progress
from entrenar_cli.reading import Reading
from entrenar_cli.terminal import Terminal, counted, plain

ANSWER_FIELD = "generated"
INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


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
    columns: list[str]

    def reading(self, encoder: Encoder, data: Path | None, terminal: Terminal) -> Reading:
        """An empty --system leaves out a run's own."""
        reading = Reading.of(self.model, encoder, data, self.columns)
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
    backend, checkpoint = open_device(request.device), open_runnable(request.model, request.base)
    reading = request.reading(checkpoint.encoder(), None, terminal)
    encoder, recognise = reading.encoder, Recogniser(system=reading.system, needs_answer=False)
    question = request.question(recognise({"prompt": prompt}), encoder)
    sampling = request.sampling(encoder)
    model = checkpoint.load(backend, backend.precision(request.precision))
    events = generate(model, backend, [question.ids], sampling)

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
    terminal.result({"text": text, "tokens_per_second": rate}, "")


def answer_file(
    request: Request, data: Path, output: Path, overwrite: bool, terminal: Terminal
) -> None:
    backend, checkpoint = open_device(request.device), open_runnable(request.model, request.base)
    check_file(output, [*matching_paths(str(data)), *checkpoint.files()], overwrite)
    reading = request.reading(checkpoint.encoder(), data, terminal)
    encoder = reading.encoder

    def convert(fields: Fields, row: Row) -> tuple[Fields, Question]:
        if ANSWER_FIELD in fields:
            raise InputError(
                f"the row already has the field '{ANSWER_FIELD}', where its answer would go"
            )
        return fields, request.question(row, encoder)

    rows, questions = zip(*reading.rows(data, convert), strict=True)
    sampling = request.sampling(encoder)
    model = checkpoint.load(backend, backend.precision(request.precision))
    answers, rate = answer_all(model, backend, encoder, questions, sampling, terminal)
    # Half a surrogate pair in a field that is only passed on comes out as the escape it came in as.
    with (
        written_aside(output) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for row, answer in zip(rows, answers, strict=True):
            file.write(
                json.dumps(row | {ANSWER_FIELD: answer}, ensure_ascii=False, default=str) + "\n"
            )
    fields = {"rows": len(rows), "output": str(output), "tokens_per_second": rate}
    terminal.result(fields, f"Answered {counted(len(rows), 'row')} into {output}")


def answer_all(
    model: LanguageModel,
    backend: Backend,
    encoder: Encoder,
    questions: Sequence[Question],
    sampling: Sampling,
    terminal: Terminal,
    idle: Arena | None = None,
) -> tuple[list[str], float]:
    """The answers, and the tokens generated a second."""
    events = generate(model, backend, [question.ids for question in questions], sampling, idle)
    answers: list[list[int]] = [[] for _ in questions]
    started, produced = time.perf_counter(), 0
    with progress(terminal, "answer", len(questions)) as advance:
        for event in events:
            produced += 1
            if not event.stop:
                answers[event.prompt].append(event.token)
            if event.last:
                advance(1)
    texts = [
        encoder.continuation(question.ids, ids)
        for question, ids in zip(questions, answers, strict=True)
    ]
    return texts, produced / (time.perf_counter() - started)
