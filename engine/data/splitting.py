"""Choosing validation rows, so that no prompt is on both sides and classes keep their shares."""

import zlib

import numpy as np

from engine.data.messages import text_of
from engine.data.rows import Completion, Conversation, Labelled, Pair, Prompt, Row, Text, TokenRow
from engine.errors import InputError
from engine.graph.dtypes import HostArray
from engine.seeds import Purpose, stream

NO_PROMPT = 0  # the key of a row that is one text


def prompt_keys(row: Row) -> tuple[int, int]:
    """Return hashes of a row's first question, and of all that precedes its last answer."""
    match row:
        case Conversation(messages):
            last = max((i for i, x in enumerate(messages) if x["role"] == "assistant"), default=0)
            before = messages[: last if last >= row.first_trained and last else None]
            first = next((x for x in before if x["role"] == "user"), before[0])
            return _key(text_of(first)), _key(" ".join(map(text_of, before)))
        case Pair(chosen) | Prompt(chosen):
            return prompt_keys(chosen)
        case Completion(text) | Labelled(text):
            key = _key(text)
        case Text(text, length):
            key = _key(text[:length])
        case TokenRow(ids, trained):
            length = [*trained[1:], True].index(True)
            key = _key(str(ids[: length + 1])) if length else NO_PROMPT
    return key, key


def _key(text: str) -> int:
    """Case and spacing do not count. Prompts that collide merely stay on the same side."""
    return zlib.crc32("".join(text.lower().split()).encode())


def by_prompt(rows: HostArray, fraction: float) -> HostArray:
    """Return a number for each row of an index, the same for rows that must stay together.

    Those are the rows with the same first question, which covers a conversation and its own
    beginnings. Where nearly all share that, as a greeting or a few-shot example, their whole
    prompts decide. Rows that have no prompt, or all the same one, go with their duplicates.
    """
    first = rows["first_prompt"].astype(np.uint64)
    values, counts = np.unique(first, return_counts=True)
    is_common = (first == values[counts.argmax()]) & (
        len(rows) - counts.max() < fraction * len(rows)
    )
    keys = np.where(is_common, rows["prompt"], first)
    return np.where((keys == NO_PROMPT) | (keys == keys[0]).all(), rows["digest"], keys)


def held_out(groups: HostArray, classes: HostArray, fraction: float) -> HostArray:
    """Return whether each row is for validation: the same rows whatever a run's seed.

    Each class's groups are shuffled, and placed from 0 to 1 by the rows that precede them. Taking
    groups in that order takes from every class in proportion, and a class's last group late.
    """
    _, first, group_of, sizes = np.unique(groups, True, True, True)
    if len(sizes) < 2:
        raise InputError("one distinct row cannot be split into training and validation data")
    wanted = np.clip(round(fraction * len(groups)), 1, len(groups) - 1)
    chance, classes = stream(0, Purpose.SPLIT).permutation(len(groups))[first], classes[first]
    order = np.lexsort((chance, classes))
    totals = np.bincount(classes, sizes)
    place = np.empty(len(sizes))
    earlier = np.cumsum(sizes[order]) - (np.cumsum(totals) - totals)[classes[order]]
    place[order] = (earlier - sizes[order] / 2) / totals[classes[order]]
    # A group that alone is too large comes last, and the smallest of those first.
    order = np.lexsort((chance, place, sizes * (sizes > wanted)))
    count = np.abs(np.cumsum(sizes[order])[:-1] - wanted).argmin() + 1
    return np.isin(group_of, order[:count])
