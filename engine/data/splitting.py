"""The validation split, which keeps each prompt on one side and is stratified by class."""

import zlib
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from engine.data import rows
from engine.data.formats.messages import text_of
from engine.data.rows import Row
from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.seeds import Purpose, make_rng

# Four hashes of ever longer parts of a row's prompt, and then the number of its questions.
PromptKeys: TypeAlias = tuple[int, int, int, int, int]
NO_PROMPT_KEYS: PromptKeys = (0, 0, 0, 0, 0)  # of a row that has no prompt
SMALL_GROUP = 8  # a group of up to this many rows is never divided


def prompt_keys(row: Row) -> PromptKeys:
    """Return the keys by which a row is grouped with others for the validation split.

    They hash its first question; all up to that; all up to its second; and its whole prompt.
    """
    match row:
        case rows.Conversation(messages):
            last = max((i for i, x in enumerate(messages) if x["role"] == "assistant"), default=0)
            before = messages[: last if last >= row.first_trained and last else None]
            texts = list(map(text_of, before))
            questions = [i for i, x in enumerate(before) if x["role"] == "user"] or [0]
            first, second = questions[0], questions[:2][-1]
            stretches = (texts[first : first + 1], texts[: first + 1], texts[: second + 1], texts)
            a, b, c, d = map(_key, map("".join, stretches))
            return a, b, c, d, len(questions)
        case rows.Pair(inner) | rows.Prompt(inner) | rows.Vote(inner) | rows.Scored(inner):
            return prompt_keys(inner)
        case rows.Completion(text) | rows.Labeled(text) | rows.TextGroup((text, *_)):
            key = _key(text)
        case rows.Text(text, length):
            key = _key(text[:length])
        case rows.TokenRow(ids, trained):
            length = [*trained[1:], True].index(True)
            key = _key(str(ids[: length + 1]) if length else "")
    return key, key, key, key, 1


@lru_cache(maxsize=2)  # most rows have one question, so their stretches are the same
def _key(text: str) -> int:
    """Hash a text without its case and spacing. Prompts that collide merely stay together."""
    return zlib.crc32("".join(text.lower().split()).encode())


def by_prompt(index: HostArray, fraction: float) -> HostArray:
    """Return a group id for each row of an index, the same for rows that must stay together.

    Those are the rows with the same first question, which covers a conversation and its own
    beginnings. A large group that branches after it, as after a greeting or a few-shot example,
    is divided by more of its prompts. Rows that have no prompt, or all the same one, stay with
    their duplicates.
    """
    first, *longer, questions = index["prompt_keys"].astype(np.int64).T
    groups = first
    for level, keys in enumerate(longer, 1):
        _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        is_large = sizes > max(SMALL_GROUP, fraction * len(index) / 4)
        if not is_large.any():
            break
        # One conversation's beginnings have as many prompts as lengths.
        branches = _distinct(group_of, keys) > 2 * _distinct(group_of, questions) + 1
        groups = np.where((is_large & branches)[group_of], keys + (level << 32), groups)
    is_alone = (first == 0) | (groups == groups[0]).all()
    return np.where(is_alone, index["digest"], groups.astype(np.uint64))


def _distinct(group_of: HostArray, values: HostArray) -> HostArray:
    """Return how many different 32-bit values each group has."""
    return np.bincount(np.unique(group_of << 32 | values) >> 32)


def held_out(groups: HostArray, classes: HostArray, fraction: float) -> HostArray:
    """Return a mask of the validation rows, which does not depend on the run's seed.

    Each class's groups are shuffled, and placed from 0 to 1 by the rows that precede them. Taking
    groups in that order takes from every class in proportion, and a class's last group late.
    """
    _, first, group_of, sizes = np.unique(groups, True, True, True)
    if len(sizes) < 2:
        raise InputError("one distinct row cannot be split into training and validation data")
    target = np.clip(round(fraction * len(groups)), 1, len(groups) - 1)
    tiebreak, classes = make_rng(0, Purpose.SPLIT).permutation(len(groups))[first], classes[first]
    order = np.lexsort((tiebreak, classes))
    totals = np.bincount(classes, sizes)
    place = np.empty(len(sizes))
    earlier = np.cumsum(sizes[order]) - (np.cumsum(totals) - totals)[classes[order]]
    place[order] = (earlier - sizes[order] / 2) / totals[classes[order]]
    # A group that alone is too large comes last, and the smallest of those first.
    order = np.lexsort((tiebreak, place, sizes * (sizes > target)))
    count = np.abs(np.cumsum(sizes[order])[:-1] - target).argmin() + 1
    return np.isin(group_of, order[:count])
