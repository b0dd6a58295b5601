"""A data file as examples, and the order in which training takes them."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np

from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.data.rows import read_rows, recognise
from engine.errors import InputError
from engine.formats.files import read_lines
from engine.seeds import Purpose, stream

EXAMPLE_BYTES, TOKEN_BYTES = 500, 5
WINDOW = 2048
PLAIN_TEXT = (".txt", ".md", ".raw")  # the endings of such files


@dataclass(frozen=True)
class LengthLimit:
    tokens: int
    overlong: Literal["error", "drop", "truncate"]
    advice: str  # what to do about a row that is too long
    window: int  # tokens in each of the examples that plain text is cut into

    @staticmethod
    def of_model(context: int) -> LengthLimit:
        """For measuring a model, where no recipe sets one."""
        return LengthLimit(context, "error", "that is the model's context", min(context, WINDOW))


@dataclass(frozen=True)
class Dataset:
    path: Path
    examples: list[Example]
    shapes: Counter[str]  # rows of each
    dropped: int
    truncated: int
    sha256: str

    @staticmethod
    def load(path: Path, encoder: Encoder, limit: LengthLimit) -> Dataset:
        if path.suffix.lower() in PLAIN_TEXT:
            examples = _windows(path, encoder, limit)
            return Dataset(path, examples, Counter(text=len(examples)), 0, 0, _sha256(path))
        shapes: Counter[str] = Counter()
        overlong = 0

        def convert(fields: dict[str, Any]) -> Example | None:
            nonlocal overlong
            shape, row = recognise(fields)
            if shape == "prompt":
                found = ", ".join(fields)
                raise InputError(f"the row has nothing to train: no completion; found {found}")
            shapes[shape] += 1
            example = encoder.example(row)
            if len(example) <= limit.tokens:
                return example
            overlong += 1
            return _shorten(example, limit)

        rows = read_rows(path, convert)
        examples = [Example(x.ids, x.trained, line) for line, x in rows.items() if x is not None]
        if not examples:
            raise InputError(
                f"every row is longer than {limit.tokens:,} tokens; {limit.advice}", path
            )
        dropped = shapes.total() - len(examples)
        return Dataset(path, examples, shapes, dropped, overlong - dropped, _sha256(path))

    @property
    def tokens(self) -> int:
        return sum(map(len, self.examples))

    @property
    def nbytes(self) -> int:
        return len(self.examples) * EXAMPLE_BYTES + self.tokens * TOKEN_BYTES

    @property
    def trained_tokens(self) -> int:
        return sum(example.trained_count for example in self.examples)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _windows(path: Path, encoder: Encoder, limit: LengthLimit) -> list[Example]:
    text = "".join(read_lines(path))
    if not text.strip():
        raise InputError("the file has no text", path)
    try:
        return encoder.windows(text, limit.window)
    except InputError as error:
        raise InputError(error.message, error.file or path) from None


def _shorten(example: Example, limit: LengthLimit) -> Example | None:
    if limit.overlong == "drop":
        return None
    if limit.overlong == "error":
        raise InputError(
            f"the row has {len(example):,} tokens, more than {limit.tokens:,}; {limit.advice}"
        )
    cut = Example(example.ids[: limit.tokens], example.trained[: limit.tokens])
    if not cut.trained_count:
        raise InputError(
            f"the row has nothing to train in its first {limit.tokens:,} tokens; {limit.advice}"
        )
    return cut


def batches(examples: Sequence[Example], size: int, seed: int | None) -> Iterator[list[Example]]:
    """Epoch after epoch, each ending in a short batch if need be. In file order without a seed."""
    for epoch in count():
        order = np.arange(len(examples))
        if seed is not None:
            stream(seed, Purpose.ORDER, epoch).shuffle(order)
        for start in range(0, len(order), size):
            yield [examples[index] for index in order[start : start + size]]
