"""Telling the metadata in a row from content or a flag that nothing reads, which is refused."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from engine.data.dialects import MASKS, METADATA
from engine.data.values import Fields, is_empty, strings_in
from engine.errors import InputError

# The names that rows use for each kind of content. Under any other name, a field is metadata.
MEDIA_URLS = {f"{kind}_{url}" for kind in ("image", "video", "audio") for url in ("url", "urls")}
MEDIA = MEDIA_URLS | {
    kind + ending
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_path", "_paths", "_file")
}
WEIGHTS = {*MASKS, "sample_weight", "mask", "masks", "train_on", "train_on_turns", "skip"} - {
    "loss"
}
INSTRUCTIONS = {"system", "system_prompt", "system_message", "developer", "instructions"}
TOOLS = {"tools", "functions"}
CONTEXT = {"context", "contexts", "passage", "document", "documents", "history", "chat_history"}
CHOICES = {"choices", "options"}
QUESTIONS = {"prompt", "question", "instruction", "input", "query", "problem"}
THOUGHTS = {"reasoning", "reasoning_content", "thinking", "think", "thought", "chain_of_thought"}
ANSWERS = {"completion", "response", "answer", "output", "target", "solution"}
VERDICTS = {"label", "kto_tag"}  # on an answer
TURNS = {"role", "speaker", "parent_id"}
LABELS = {"label", "labels"}
SECOND_TEXTS = {"text_pair", "text_b", "text2", "sentence2", "question2", "hypothesis"}
TOKEN_DATA = {"seq_lengths", "pixel_values"}

METADATA_WORDS = {
    *("id", "ids", "uuid", "identifier", "hash", "index", "idx", "turn", "type", "version"),
    *("time", "timestamp", "date", "created", "updated", "meta", "metadata", "source", "url"),
    *("score", "scores", "rating", "reward", "rank", "tokens", "token", "model", "author"),
    *("lang", "language", "category", "tags", "topic", "sender"),
}
FLAG_WORDS = {
    *("loss", "mask", "train", "weight", "label"),
    *("skip", "ignore", "keep", "exclude", "include"),
}
CONTENT_WORDS = {*MEDIA, "text", "content", "file"}
SHORT_TEXT = 20  # characters, up to which a text may be found within another by chance


def ignoring(name: str) -> str:
    """Return the advice with which every refusal of a field ends."""
    return f"data.columns: {{{name}: null}} or --column {name}=null ignores it"


def is_metadata(key: str, value: Any) -> bool:
    """Whether a key of a message or a part can be left out without changing what it says."""
    if key in METADATA or is_empty(value):
        return True
    words = _words(key)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return not words & FLAG_WORDS
    return bool(words & METADATA_WORDS) and not words & (FLAG_WORDS | CONTENT_WORDS)


@lru_cache(maxsize=1024)
def _words(key: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z]{3})(id|at)$", r"_\1", key)))


def require_unneeded(
    fields: Fields, names: Iterable[str], read: Any, takes_input: bool = False
) -> None:
    """Refuse a field among `names` that says something which the values in `read` do not.

    `takes_input` is whether the row's prompt could be joined to a field that is mapped to `input`.
    """
    for name in names:
        if is_empty(value := fields[name]) or _is_neutral(name, value):
            continue
        if name not in MEDIA | WEIGHTS | TURNS | LABELS | TOKEN_DATA and _repeats(value, read):
            continue
        advice = _advice(name, takes_input and isinstance(value, str))
        raise InputError(f"the field '{name}' would be left out; {advice}; {ignoring(name)}")


def require_approved(fields: Fields) -> None:
    """Refuse a row whose answer is marked as a bad one, as in data for KTO."""
    for name in VERDICTS.intersection(fields):
        if str(fields[name]).strip().lower() in ("false", "0", "0.0", "-1", "-1.0"):
            problem = f"{name}: {fields[name]} marks a bad answer, which fine-tuning would teach"
            raise InputError(f"{problem}; if it is a class, {ignoring(name)}")


def _is_neutral(name: str, value: Any) -> bool:
    """Whether a value is the weight that every row has, or only says that a row has reasoning."""
    text = str(value).strip().lower()
    if name in THOUGHTS:
        return text in ("on", "off", "true", "false", "low", "medium", "high")
    trains = MASKS.get(name, name != "skip")
    return name in WEIGHTS and text in (("1", "1.0", "true") if trains else ("0", "0.0", "false"))


def _repeats(value: Any, read: Any) -> bool:
    """Whether all the words of a value are within the text of `read`, in their order."""
    whole, texts = " ".join(strings_in(read)), list(strings_in(value)) or [str(value)]
    if all(len(text) > SHORT_TEXT and text in whole for text in texts):
        return True
    whole = _words_alone(whole)
    return all(_words_alone(text) in whole for text in texts)


def _words_alone(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text), ""])


def _advice(name: str, can_be_input: bool) -> str:
    for names, advice in (
        (MEDIA, "only text can be trained"),
        (TOKEN_DATA, "each row must be one sequence of text, as packing is done here"),
        (WEIGHTS, "rows cannot be weighted, so delete those that are not to be trained"),
        (LABELS, "to predict it, set a recipe's task to classify or regress"),
        (TURNS, "if each row is one message, gather them into a list of messages"),
        (ANSWERS, f"to train on it, set data.columns to {{prompt: FIELD, completion: {name}}}"),
        (INSTRUCTIONS - {"system"}, f"as a system prompt, it is data.columns: {{system: {name}}}"),
    ):
        if name in names:
            return advice
    if can_be_input and name not in THOUGHTS:
        return f"to join it to the prompt, set data.columns to {{input: {name}}}"
    return "if the model is to see it, write it into the row's text or messages"
