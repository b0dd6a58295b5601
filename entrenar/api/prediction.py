"""The texts that a classifier, a regressor or a reward model reads, and the fields it gives."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

from engine.backends.protocol import Backend
from engine.data.examples import Example
from engine.data.labels import Labels, Problem
from engine.data.rows import Labeled, Pair, Row, Scored
from engine.data.values import Fields, checked_text, parse_json
from engine.errors import InputError
from engine.events import warn
from engine.models.language_model import LanguageModel
from entrenar.data.in_memory import as_json_line
from entrenar.data_reader import DataReader
from entrenar.generation import predict_all

OF_REJECTED = "generated_rejected"  # the field for the reward of a pair's second answer


def as_row(item: Any) -> Fields:
    """Return a text, a pair of texts or a conversation as the fields of a row."""
    if isinstance(item, list | tuple) and item and isinstance(item[0], Mapping):
        return {"messages": parse_json(as_json_line(item, "messages"))}
    if isinstance(item, list | tuple) and len(item) == 2:
        return {"text": item[0], "text_pair": checked_text(item[1], "text_pair")}
    return {"text": item}


def tokenized(row: Row, reader: DataReader, is_encoder: bool) -> list[Example]:
    """Return a row's text for a head to read, or a preference pair's two."""
    tokenizer, limit = reader.tokenizer, reader.limit
    if (length := max(map(len, texts := tokenizer.example(row).sequences))) <= limit.tokens:
        return texts
    if limit.overlong != "truncate" and not is_encoder:
        raise InputError(f"the text has {length:,} tokens; this model takes {limit.tokens:,}")
    warn(f"texts are truncated to this model's {limit.tokens:,} tokens")
    if isinstance(row, Labeled):
        return [tokenizer.whole_texts(row, limit.tokens)]
    assert isinstance(row, Scored)
    answers = [row.row.chosen, row.row.rejected] if isinstance(row.row, Pair) else [row.row]
    return [tokenizer.to_score(answer, limit.tokens) for answer in answers]


def added_fields(fields: Fields, row: Row, labels: Labels) -> list[str]:
    """Return the names of the fields that a row's prediction is written to."""
    if isinstance(row, Scored):
        name = "reward" if "generated" in fields else "generated"  # that is another model's answer
        return [name, *[OF_REJECTED] * isinstance(row.row, Pair)]
    return ["generated", *["probabilities"] * (labels.problem is not Problem.VALUE)]


def predict_rows(
    network: LanguageModel, backend: Backend, rows: Sequence[list[Example]]
) -> tuple[list[dict[str, Any]], float]:
    """Return each row's values for any of the `added_fields`, and the tokens read a second."""
    predictions, rate = predict_all(network, backend, list(chain(*rows)))
    remaining, found = iter(predictions), []
    for first, *second in (islice(remaining, len(row)) for row in rows):
        rejected = {OF_REJECTED: second[0]["label"]} if second else {}
        found.append({"generated": first["label"], "reward": first["label"], **first, **rejected})
    return found, rate


def as_text(label: str | float | list[str]) -> str:
    if isinstance(label, float):
        return f"{label:.6g}"
    return json.dumps(label, ensure_ascii=False) if isinstance(label, list) else label
