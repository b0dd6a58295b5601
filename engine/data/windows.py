"""Cutting a plain text of any size into examples."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import TextIO

import numpy as np

from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.errors import InputError
from engine.formats.text import pieces_of

PIECE = 1 << 18  # characters that are tokenised at once
MARGIN = 64  # tokens at a piece's edge, which depend on what lies beyond it


def _tokens(file: TextIO, encoder: Encoder) -> Iterator[tuple[int, int]]:
    """Each id with its line. Pieces overlap, so the ids are those of the whole text."""
    pieces = pieces_of(file, PIECE)
    text, done, line = next(pieces, ""), 0, 1
    if not text.strip() and len(text) < PIECE:
        raise InputError("the file has no text")
    while True:
        more = next(pieces, "")
        ids, offsets = encoder.encode(text)
        starts = [start for start, _ in offsets]
        first = bisect_left(starts, done)
        if done and starts[first : first + 1] != [done]:  # a token straddles the seam
            ids, offsets = encoder.encode(text := text[done:])
            starts, first, done = [start for start, _ in offsets], 0, 0
        last = max(first, bisect_left(starts, starts[-MARGIN:][0])) if more and ids else len(ids)
        for token, start in zip(ids[first:last], starts[first:last], strict=True):
            line, done = line + text.count("\n", done, start), start
            yield token, line
        if not more:
            return
        seam = starts[last] if last < len(ids) else len(text)
        kept = starts[max(last - MARGIN, 0)] if ids else seam
        line += text.count("\n", done, seam)
        text, done = text[kept:] + more, seam - kept


def windows(file: TextIO, encoder: Encoder, length: int) -> Iterator[tuple[int, Example]]:
    """Examples of at most `length` tokens, with their lines. Each opens as a text does.

    Without a BOS, a window repeats the token before it, so that every token is predicted.
    """
    opening, eos = encoder.tokenizer.opening_ids, encoder.tokenizer.eos_id
    lead = len(opening) or 1
    if length <= lead:
        raise InputError(f"a window of {length} tokens leaves nothing to train")

    def example(ids: list[int]) -> Example:
        return Example(np.array(encoder.checked(ids), np.int32), np.arange(len(ids)) >= lead)

    ids, start, token = list(opening), 1, None
    for count, (token, line) in enumerate(_tokens(file, encoder)):
        if count == 0 and [token] == opening:  # the text brought its own
            continue
        if len(ids) == length:
            yield start, example(ids)
            ids, start = list(opening) or ids[-1:], line
        ids.append(token)
    if eos not in (None, token):
        if len(ids) == length:
            yield start, example(ids)
            ids = list(opening) or ids[-1:]
        ids.append(eos or 0)
    if len(ids) > lead:
        yield start, example(ids)
