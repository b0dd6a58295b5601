"""Telling the metadata in a row from content or a flag that nothing reads, which is refused."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from engine.data.dialects import MASKS, METADATA
from engine.data.values import Fields, is_empty, strings_in
from engine.errors import InputError

# The names that rows use for each kind of content. Under any other name, a field is metadata.
MEDIA = {
    f"{kind}{ending}"
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file")
}
WEIGHTS = {*MASKS, "sample_weight", "mask", "masks", "train_on", "train_on_turns", "skip"}
INSTRUCTIONS = {"system", "system_prompt", "system_message", "tools", "functions"}
CONTEXT = {"context", "contexts", "passage", "document", "documents", "history", "chat_history"}
QUESTIONS = {"prompt", "question", "instruction", "input", "query", "problem", "options", "choices"}
REASONING = {"reasoning", "reasoning_content", "thinking", "think", "thought", "chain_of_thought"}
ANSWERS = {"completion", "response", "answer", "output", "target", "solution"}
TURNS = {"role", "speaker", "from", "parent_id"}
LABELS = {"label", "labels"}
SECOND_TEXTS = {"text_pair", "text_b", "text2", "sentence2", "hypothesis"}
TOKEN_DATA = {"seq_lengths", "pixel_values"}

METADATA_WORDS = {
    *("id", "ids", "uuid", "identifier", "hash", "index", "idx", "turn", "type", "version"),
    *("time", "timestamp", "date", "created", "updated", "meta", "metadata", "source", "url"),
    *("score", "scores", "rating", "reward", "rank", "tokens", "token", "model", "author"),
    *("lang", "language", "category", "tags", "topic"),
}
LONGEST_WORD = 20  # characters; a shorter text may be found within another by chance
FLAG_WORDS = {"loss", "mask", "train", "weight", "skip", "ignore", "keep", "exclude", "include"}


def ignoring(name: str) -> str:
    """Return the advice with which every refusal of a field ends."""
    return f"data.columns: {{{name}: null}} or --column {name}=null ignores it"


def is_metadata(key: str, value: Any) -> bool:
    """Whether a key of a message or a part can be left out without changing what it says."""
    if key in METADATA or is_empty(value):
        return True
    words = _words(key)
    if words & (FLAG_WORDS | MEDIA | {"text", "content", "file"}):
        return False
    return bool(words & METADATA_WORDS) or (
        isinstance(value, int | float) and type(value) is not bool
    )


@lru_cache(maxsize=1024)
def _words(key: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z]{3})(id|at)$", r"_\1", key)))


def require_unneeded(fields: Fields, names: Iterable[str], read: Any) -> None:
    """Refuse a field among `names` that says something which the values in `read` do not."""
    for name in names:
        if is_empty(value := fields[name]) or _is_neutral(name, value):
            continue
        if name not in MEDIA | WEIGHTS | TURNS | LABELS | TOKEN_DATA and _repeats(value, read):
            continue
        raise InputError(f"the field '{name}' would be left out; {_advice(name)}{ignoring(name)}")


def _is_neutral(name: str, value: Any) -> bool:
    trains = MASKS.get(name, name != "skip")
    spellings = ("1", "1.0", "true") if trains else ("0", "0.0", "false")
    return name in WEIGHTS and str(value).lower() in spellings


def _repeats(value: Any, read: Any) -> bool:
    """Whether all the words of a value are within the text of `read`, in their order."""
    whole, texts = " ".join(strings_in(read)), list(strings_in(value)) or [str(value)]
    if all(len(text) > LONGEST_WORD and text in whole for text in texts):
        return True
    whole = _words_alone(whole)
    return all(_words_alone(text) in whole for text in texts)


def _words_alone(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text), ""])


def _advice(name: str) -> str:
    if name in MEDIA:
        return "only text can be trained; "
    if name in TOKEN_DATA:
        return "each row must be one sequence of text, as packing is done here; "
    if name in WEIGHTS:
        return "rows cannot be weighted, so delete those that are not to be trained; "
    if name in LABELS:
        return "to predict it, set task to classify or regress; "
    if name in TURNS:
        return "if each row is one message, gather them into a list of messages; "
    if name in ANSWERS:
        return f"to train on it, set data.columns to {{prompt: FIELD, completion: {name}}}; "
    if name in CONTEXT | QUESTIONS:
        return f"if it is part of the prompt, map it with data.columns, as in {{input: {name}}}; "
    return ""
