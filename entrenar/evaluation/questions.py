"""Held-out rows as prompts for a model to answer, with the answers that are expected."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.data import rows
from engine.data.formats.masks import TRAIN
from engine.data.row_errors import RowErrors
from engine.data.source_reader import Record
from engine.data.tokenization.example_tokenizer import ExampleTokenizer, Question
from engine.data.values import Fields
from engine.errors import InputError


class Turn(NamedTuple):
    """An assistant's turn that is to be generated, after the conversation as the row has it."""

    question: Question
    calls: Sequence[Fields]  # that the row has in this turn


class AskedRow(NamedTuple):
    """A row with the turns to generate, the last of which is its answer. A head has none."""

    record: Record
    turns: Sequence[Turn]

    @property
    def reference(self) -> str | None:
        return self.turns[-1].question.answer


def asked_rows(
    records: Sequence[Record], tokenizer: ExampleTokenizer, every_call: bool
) -> list[AskedRow]:
    """Return each row's last answer and, with `every_call`, its earlier turns that call tools."""
    asked, errors = [], RowErrors()
    for record in records:
        try:
            turns = [_turn(row, tokenizer) for row in _rows_to_ask(record.row, every_call)]
            asked.append(AskedRow(record, turns))
        except InputError as error:
            errors.add(error, record.place)
    errors.raise_any()
    return asked


def _rows_to_ask(row: rows.Row, every_call: bool) -> list[rows.Row]:
    match row:
        case rows.Labeled():
            return []
        case rows.Pair(inner) | rows.Prompt(inner) | rows.Vote(inner):
            return _rows_to_ask(inner, every_call)
        case rows.Text(_, 0):
            raise InputError("a metric needs a prompt and an answer, and this row is one text")
        case rows.Conversation(messages, first_trained):
            turns = enumerate(messages[first_trained:], first_trained)
            answers = [i for i, x in turns if x["role"] == "assistant" and x.get(TRAIN, True)]
            calling = [i for i in answers[:-1] if every_call and "tool_calls" in messages[i]]
            ends = [*calling, *answers[-1:]]
            return [replace(row, messages=messages[: end + 1]) for end in ends] or [row]
    return [row]


def _turn(row: rows.Row, tokenizer: ExampleTokenizer) -> Turn:
    question, calls = tokenizer.question(row), []
    if isinstance(row, rows.Conversation) and row.is_answered:
        calls = row.messages[-1].get("tool_calls", [])
    if calls or (question.answer or "").strip():
        question = question._replace(answer=tokenizer.trained_answer(row) or question.answer)
    return Turn(question, calls)
