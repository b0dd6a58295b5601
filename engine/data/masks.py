"""Loss masks: the flags that say which turns, and which parts of one, are not trained."""

from itertools import groupby
from typing import Any

from engine.data.dialects import ANSWERING, CHARACTER_MASKS, MASKS
from engine.data.unread import ignoring
from engine.data.values import Fields, is_empty
from engine.errors import InputError

# The keys that a message has for them, once it is read.
TRAIN = "train"  # False, where none of an answer is trained
SEGMENTS = "train_segments"  # where some is: its texts in order, each as [text, is trained]
TRAIN_PROMPT = "train_prompt"  # on any other turn, the name of a flag that asks to train it


def take_flag(keys: Fields, place: str) -> bool | None:
    """Take the flags out of a message, a part or a call, and return whether it is trained."""
    flags = []
    for key in [key for key in keys if key in MASKS]:
        if (value := keys.pop(key)) not in (0, 1):
            problem = f"{place}.{key} must be 0 or 1, as a turn is trained or not"
            raise InputError(f"{problem}; {ignoring(key)}")
        flags.append(bool(value) == MASKS[key])
    return all(flags) if flags else None


def take_turns_flag(message: Fields, place: str) -> None:
    """Note in a message if its flags mask an answer, or ask to train any other turn."""
    key, is_answer = next((x for x in message if x in MASKS), ""), message["role"] in ANSWERING
    is_trained = take_flag(message, place)
    if is_answer and is_trained is False:
        message[TRAIN] = False
    elif not is_answer and is_trained:
        message[TRAIN_PROMPT] = key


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
                    is_trained = bool(take_flag(dict(item), f"{place}.{key}"))
                    flags[first : last + 1] = [is_trained] * len(text[first : last + 1])
                case _:
                    raise InputError(f"{problem}; {ignoring(key)}")
        runs = groupby(zip(text, flags, strict=True), lambda pair: pair[1])
        set_segments(message, [["".join(x for x, _ in run), flag] for flag, run in runs])


def set_segments(message: Fields, segments: list[list[Any]]) -> None:
    """Note in an answer which of its texts are trained, unless all are. A flag may be None."""
    if message["role"] not in ANSWERING:
        message |= {TRAIN_PROMPT: TRAIN} if any(flag for _, flag in segments) else {}
        return
    segments = [[text, flag is not False] for text, flag in segments]
    if all(flags := [flag for _, flag in segments]):
        return
    if any(flags) or "tool_calls" in message:
        message[SEGMENTS] = segments
    else:
        message[TRAIN] = False
