"""Loss masks: the flags that say which turns, and which parts of one, are not trained."""

from itertools import groupby
from typing import Any

from engine.data.dialects import CALL, CHARACTER_MASKS, MASKS
from engine.data.unread import ignoring
from engine.data.values import Fields, is_empty
from engine.errors import InputError

# The keys that a message has for them, once it is read.
TRAIN = "train"  # False, where none of an answer is trained
SEGMENTS = "train_segments"  # where some is: its texts in order, each as [text, is trained]


def take_flag(keys: Fields, role: str, place: str) -> bool:
    """Take the flags out of a message or a part, and return False if they mask an answer."""
    is_answer, flags = role in ("assistant", CALL), []
    for key in [key for key in keys if key in MASKS]:
        if (value := keys.pop(key)) not in (0, 1):
            problem = f"{place}.{key} must be 0 or 1, as a turn is trained or not"
            raise InputError(f"{problem}; {ignoring(key)}")
        flags.append(bool(value) == MASKS[key])
        if flags[-1] and not is_answer:
            problem = f"{place}.{key} asks to train a {role} turn, as only data.train_on: all does"
            raise InputError(f"{problem}; {ignoring(key)}")
    return all(flags) or not is_answer


def take_character_masks(message: Fields, place: str) -> None:
    """Read Axolotl's ranges of characters, which include their ends. The rest is not trained."""
    for key in CHARACTER_MASKS.intersection(message):
        if is_empty(ranges := message.pop(key)):
            continue
        text = message["content"]
        problem = f"{place}.{key} must list begin_offset, end_offset and train within a string"
        if not isinstance(text, str) or not isinstance(ranges, list):
            raise InputError(f"{problem}; {ignoring(key)}")
        flags = [False] * len(text)
        for item in ranges:
            match item:
                case {"begin_offset": int(first), "end_offset": int(last), "train": _} if (
                    0 <= first <= last
                ):
                    is_trained = take_flag(dict(item), message["role"], f"{place}.{key}")
                    flags[first : last + 1] = [is_trained] * len(text[first : last + 1])
                case _:
                    raise InputError(f"{problem}; {ignoring(key)}")
        runs = groupby(zip(text, flags, strict=True), lambda pair: pair[1])
        set_segments(message, [["".join(x for x, _ in run), flag] for flag, run in runs])


def set_segments(message: Fields, segments: list[list[Any]]) -> None:
    """Note in an answer which of its texts are trained, unless all are."""
    flags = [flag for _, flag in segments]
    if message["role"] != "assistant" or all(flags):
        return
    if any(flags) or "tool_calls" in message:
        message[SEGMENTS] = segments
    else:
        message[TRAIN] = False
