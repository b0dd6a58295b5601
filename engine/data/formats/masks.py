"""Parsers for the loss-mask flags that say which turns, or parts of a turn, are trained."""

from itertools import groupby
from typing import Any

from engine.data.formats.dialects import ANSWERING, CHARACTER_MASKS, MASKS
from engine.data.formats.unused_fields import ignore_hint
from engine.data.values import Fields, is_empty
from engine.errors import InputError

# The keys under which a parsed message holds its loss mask.
TRAIN = "train"  # False, where none of an answer is trained
PART_MASKS = "train_segments"  # where some is: its texts in order, each as [text, is trained]
TRAIN_PROMPT = "train_prompt"  # on any other turn, the name of a flag that asks to train it


def pop_flag(keys: Fields, place: str) -> bool | None:
    """Pop the mask flags of a message, part or call; return whether it is trained, if they say."""
    flags = []
    for key in [key for key in keys if key in MASKS]:
        if (value := keys.pop(key)) not in (0, 1):
            problem = f"{place}.{key} must be 0 or 1, as a turn is trained or not"
            raise InputError(f"{problem}; {ignore_hint(key)}")
        flags.append(bool(value) == MASKS[key])
    return all(flags) if flags else None


def pop_turn_flag(message: Fields, place: str) -> None:
    """Pop a message's mask flags, recording if they mask an answer or train any other turn."""
    key, is_answer = next((x for x in message if x in MASKS), ""), message["role"] in ANSWERING
    is_trained = pop_flag(message, place)
    if is_answer and is_trained is False:
        message[TRAIN] = False
    elif not is_answer and is_trained:
        message[TRAIN_PROMPT] = key


def pop_character_masks(message: Fields, place: str) -> None:
    """Pop and apply Axolotl's inclusive character ranges. Text outside them is not trained."""
    for key in CHARACTER_MASKS.intersection(message):
        if is_empty(ranges := message.pop(key)):
            continue
        text = message["content"]
        problem = f"{place}.{key} must list begin_offset, end_offset and train within a string"
        if not isinstance(text, str) or not isinstance(ranges, list):
            raise InputError(f"{problem}; {ignore_hint(key)}")
        flags = [False] * len(text)
        for item in ranges:
            match item:
                case {"begin_offset": int(first), "end_offset": int(last), "train": _} if (
                    0 <= first <= last
                ):
                    is_trained = bool(pop_flag(dict(item), f"{place}.{key}"))
                    flags[first : last + 1] = [is_trained] * len(text[first : last + 1])
                case _:
                    raise InputError(f"{problem}; {ignore_hint(key)}")
        groups = groupby(zip(text, flags, strict=True), lambda pair: pair[1])
        set_part_masks(message, [["".join(x for x, _ in group), flag] for flag, group in groups])


def set_part_masks(message: Fields, parts: list[list[Any]]) -> None:
    """Record which texts of an answer are trained, unless all are. A None flag means trained."""
    if message["role"] not in ANSWERING:
        message |= {TRAIN_PROMPT: TRAIN} if any(flag for _, flag in parts) else {}
        return
    parts = [[text, flag is not False] for text, flag in parts]
    if all(flags := [flag for _, flag in parts]):
        return
    if any(flags) or "tool_calls" in message:
        message[PART_MASKS] = parts
    else:
        message[TRAIN] = False
