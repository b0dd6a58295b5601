"""Running a model on tokenized prompts, for text or for labels, with progress."""

import time
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from engine.backends.protocol import Backend
from engine.data.examples import Example
from engine.data.tokenization.example_tokenizer import ExampleTokenizer, Question
from engine.events import info, progress
from engine.generation.sampling import SamplingParams
from engine.generation.scheduler import NewToken, generate
from engine.models.language_model import LanguageModel
from engine.runtime.program import Arena
from engine.train.predicting import predict
from entrenar.text import counted

INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class Answer(NamedTuple):
    """The text that a model generated for a prompt, and why it ended."""

    text: str
    finish_reason: Literal["stop", "length"]


def answer_all(
    model: LanguageModel,
    backend: Backend,
    tokenizer: ExampleTokenizer,
    questions: Sequence[Question],
    sampling: SamplingParams,
    arena: Arena | None = None,
) -> tuple[list[Answer], float]:
    """Return each prompt's answer, and the tokens generated a second. It may use an idle arena."""
    tokens = generate(model, backend, [question.ids for question in questions], sampling, arena)
    answers: list[list[int]] = [[] for _ in questions]
    started, stopped = time.perf_counter(), set()
    with progress("answer", len(questions)) as advance:
        for token in tokens:
            if token.stop:
                stopped.add(token.prompt)
            else:
                answers[token.prompt].append(token.token)
            if token.last:
                advance(1)
    finished = [
        Answer(tokenizer.continuation(question.ids, ids), "stop" if number in stopped else "length")
        for number, (question, ids) in enumerate(zip(questions, answers, strict=True))
    ]
    return finished, (sum(map(len, answers)) + len(stopped)) / (time.perf_counter() - started)


def stream_answer(
    tokens: Iterable[NewToken], question: Question, tokenizer: ExampleTokenizer
) -> Generator[str, None, tuple[Answer, int]]:
    """Yield the text of one answer as it comes, and return it with its number of tokens."""
    ids, text, has_stopped = list[int](), "", False
    for token in tokens:
        ids += [] if (has_stopped := token.stop) else [token.token]
        shown, text = text, tokenizer.continuation(question.ids, ids)
        text = text if token.last else text.rstrip(INCOMPLETE)
        if piece := text[len(shown) :]:
            yield piece
    return Answer(text, "stop" if has_stopped else "length"), len(ids) + has_stopped


def predict_all(
    model: LanguageModel, backend: Backend, texts: Sequence[Example]
) -> tuple[list[dict[str, Any]], float]:
    """Return a head's prediction for each text, and the tokens read a second."""
    started, predictions = time.perf_counter(), []
    with progress("row", len(texts)) as advance:
        for prediction in predict(model, backend, texts):
            predictions.append(prediction)
            advance(1)
    return predictions, sum(map(len, texts)) / (time.perf_counter() - started)


def report_cut_answers(finish_reasons: Sequence[str]) -> None:
    """Say how many answers ended at a limit on their length, if any did."""
    if cut := finish_reasons.count("length"):
        limits = "‹max_new_tokens› or the model's context"
        info(f"{limits} cut {cut:,} of {counted(len(finish_reasons), 'answer')} short")
