"""Tokenization of the texts that a classifier or an embedding model reads whole."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from tokenizers import Encoding


class PairLayout(NamedTuple):
    """The special tokens that a tokenizer puts around the two texts of a pair."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    has_types: bool  # whether the second text has the token type 1

    @classmethod
    def of(cls, sample: Encoding) -> Self:
        """Read the layout from a pair that the tokenizer has encoded."""
        parts: tuple[list[int], ...] = ([], [], [])
        texts_seen = 0
        for token, text in zip(sample.ids, sample.sequence_ids, strict=True):
            if text is None:
                parts[texts_seen].append(token)
            else:
                texts_seen = text + 1
        return cls(parts[0], parts[1], parts[2], has_types=any(sample.type_ids))

    def join(self, first: list[int], second: list[int], limit: int | None) -> tuple[list[int], int]:
        """Return a pair's ids, within any `limit`, and the index where its second text starts."""
        if limit is not None:
            room = max(limit - len(self.opening) - len(self.between) - len(self.closing), 0)
            lengths = _longest_first(len(first), len(second), room)
            first, second = first[: lengths[0]], second[: lengths[1]]
        before = [*self.opening, *first, *self.between]
        return [*before, *second, *self.closing], len(before)


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Return the lengths that two texts keep when the longer is cut first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def closed(ids: Sequence[int], closing: Sequence[int], limit: int | None) -> list[int]:
    """Return a text's ids and then its closing tokens, which are kept when it is cut to `limit`."""
    return [*ids[: None if limit is None else max(limit - len(closing), 1)], *closing]
