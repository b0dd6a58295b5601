"""The cutting of a plain text of any size into windows of tokens, each one example."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from engine.data.examples import Example
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.formats.text import pieces_of

PIECE = 1 << 18  # characters that are tokenized at once
MARGIN = 64  # tokens at a piece's edge, which depend on what lies beyond it


def _tokens(file: TextIO, tokenizer: ExampleTokenizer) -> Iterator[tuple[int, int]]:
    """Yield each token id with its line. Pieces overlap, so the ids match the whole text's."""
    pieces = pieces_of(file, PIECE)
    text, done, line = next(pieces, ""), 0, 1
    if not text.strip() and len(text) < PIECE:
        raise InputError("the file has no text")
    while True:
        more = next(pieces, "")
        ids, offsets = tokenizer.encode(text)
        starts = [start for start, _ in offsets]
        first = bisect_left(starts, done)
        if done and starts[first : first + 1] != [done]:  # a token straddles the boundary
            ids, offsets = tokenizer.encode(text := text[done:])
            starts, first, done = [start for start, _ in offsets], 0, 0
        last = max(first, bisect_left(starts, starts[-MARGIN:][0])) if more and ids else len(ids)
        for token, start in zip(ids[first:last], starts[first:last], strict=True):
            line, done = line + text.count("\n", done, start), start
            yield token, line
        if not more:
            return
        boundary = starts[last] if last < len(ids) else len(text)
        kept = starts[max(last - MARGIN, 0)] if ids else boundary
        line += text.count("\n", done, boundary)
        text, done = text[kept:] + more, boundary - kept


def windows(
    file: TextIO, tokenizer: ExampleTokenizer, length: int
) -> Iterator[tuple[int, Example]]:
    """Yield examples of at most `length` tokens with their lines, each starting with BOS.

    Without a BOS, a window repeats the token before it, so that every token is predicted.
    """
    bos, eos = tokenizer.raw.opening_ids, tokenizer.raw.eos_id
    lead = len(bos) or 1
    if length <= lead:
        raise InputError(f"a window of {length} tokens leaves nothing to train")

    def example(ids: list[int]) -> Example:
        loss_mask = np.arange(len(ids)) >= lead
        return Example(np.array(tokenizer.checked(ids), np.int32), loss_mask)

    ids, start, token = list(bos), 1, None
    for count, (token, line) in enumerate(_tokens(file, tokenizer)):
        if count == 0 and [token] == bos:  # the text has its own BOS
            continue
        if len(ids) == length:
            yield start, example(ids)
            ids, start = list(bos) or ids[-1:], line
        ids.append(token)
    if eos not in (None, token):
        if len(ids) == length:
            yield start, example(ids)
            ids = list(bos) or ids[-1:]
        ids.append(eos or 0)
    if len(ids) > lead:
        yield start, example(ids)
