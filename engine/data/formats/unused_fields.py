"""Checks on the fields that no format reads: metadata is ignored, but content is an error."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from engine.data.formats.dialects import MASKS, METADATA
from engine.data.labels import CLEARLY_BAD, vote_key
from engine.data.values import Fields, is_empty, strings_in
from engine.errors import InputError

# The names that rows use for each kind of content. Under any other name, a field is metadata.
MEDIA_KINDS = ("image", "video", "audio")
MEDIA_URLS = {kind + x for kind in MEDIA_KINDS for x in ("_url", "_urls")}
MEDIA = {kind + x for kind in MEDIA_KINDS for x in ("", "s", "_path", "_paths", "_file")}
MEDIA |= MEDIA_URLS
WEIGHTS = {"sample_weight", "mask", "masks", "train_on", "train_on_turns", "skip"}
WEIGHTS |= MASKS.keys() - {"loss"}
INSTRUCTIONS = {"system", "system_prompt", "system_message", "developer", "instructions"}
TOOLS = {"tools", "functions"}
CONTEXT = {"context", "contexts", "passage", "document", "documents", "history", "chat_history"}
CHOICES = {"choices", "options"}
QUESTIONS = {"prompt", "question", "instruction", "input", "query", "problem"}
REASONING = {"reasoning", "reasoning_content", "thinking", "think", "thought", "chain_of_thought"}
ANSWERS = {"completion", "response", "answer", "output", "target", "solution"}
RATINGS = {"label", "kto_tag"}  # that mark an answer as good or bad
TURNS = {"role", "speaker", "parent_id"}
LABELS = {"label", "labels"}
SECOND_TEXTS = {"text_pair", "text_b", "text2", "sentence2", "question2", "hypothesis"}
NEGATIVES = {"neg", "hard_negative", "hard_negatives", "negative_passages"}
TOKEN_DATA = {"seq_lengths", "pixel_values"}

METADATA_WORDS = {
    *("id", "ids", "uuid", "identifier", "hash", "index", "idx", "turn", "type", "version"),
    *("time", "timestamp", "date", "created", "updated", "meta", "metadata", "source", "url"),
    *("score", "scores", "rating", "reward", "rank", "tokens", "token", "model", "author"),
    *("lang", "language", "category", "tags", "topic", "sender"),
}
FLAG_WORDS = {"loss", "mask", "train", "weight", "label"}
FLAG_WORDS |= {"skip", "ignore", "keep", "exclude", "include"}
CONTENT_WORDS = {*MEDIA, "text", "content", "file"}
SHORT_TEXT = 20  # characters, up to which a text may be found within another by chance


def ignore_hint(name: str) -> str:
    """Return the advice on how to ignore a field, which ends every error about one."""
    return f"data.columns: {{{name}: null}} or ‹column› {name}=null ignores it"


def is_metadata(key: str, value: Any) -> bool:
    """Return whether a key of a message or a part can be dropped without losing content."""
    if key in METADATA or is_empty(value):
        return True
    words = _words(key)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return not words & FLAG_WORDS
    return bool(words & METADATA_WORDS) and not words & (FLAG_WORDS | CONTENT_WORDS)


@lru_cache(maxsize=1024)
def _words(key: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z]{3})(id|at)$", r"_\1", key)))


def require_redundant(
    fields: Fields, names: Iterable[str], read: Any, takes_input: bool = False
) -> None:
    """Reject a field among `names` that has content which the values in `read` lack.

    `takes_input` is whether the row's prompt could be joined to a field that is mapped to `input`.
    """
    for name in names:
        if is_empty(value := fields[name]) or _is_neutral(name, value):
            continue
        if name not in MEDIA | WEIGHTS | TURNS | LABELS | TOKEN_DATA and _repeats(value, read):
            continue
        advice = _advice(name, takes_input and isinstance(value, str))
        raise InputError(f"the field '{name}' would be left out; {advice}; {ignore_hint(name)}")


def require_good_answer(fields: Fields) -> None:
    """Reject a row whose answer is marked as a bad one, as in data for KTO."""
    for name in RATINGS.intersection(fields):
        if vote_key(str(fields[name]).strip().removesuffix(".0")) in CLEARLY_BAD:
            problem = f"{name}: {fields[name]} marks a bad answer, which fine-tuning would teach"
            advice = "a recipe with task: kto learns from such votes, and evaluates on them"
            raise InputError(f"{problem}; {advice}; if it is a class, {ignore_hint(name)}")


def _is_neutral(name: str, value: Any) -> bool:
    """Return whether a value is the default weight, or only says that a row has reasoning."""
    text = str(value).strip().lower()
    if name in REASONING:
        return text in ("on", "off", "true", "false", "low", "medium", "high")
    trains = MASKS.get(name, name != "skip")
    return name in WEIGHTS and text in (("1", "1.0", "true") if trains else ("0", "0.0", "false"))


def _repeats(value: Any, read: Any) -> bool:
    """Return whether all the words of a value occur, in order, in the text of `read`."""
    whole, texts = " ".join(strings_in(read)), list(strings_in(value)) or [str(value)]
    if all(len(text) > SHORT_TEXT and text in whole for text in texts):
        return True
    whole = _words_only(whole)
    return all(_words_only(text) in whole for text in texts)


def _words_only(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text), ""])


def _advice(name: str, can_be_input: bool) -> str:
    for names, advice in (
        (MEDIA, "only text can be trained"),
        (TOKEN_DATA, "each row must be one sequence of text, as packing is done here"),
        (WEIGHTS, "rows cannot be weighted, so delete those that are not to be trained"),
        (LABELS, "to predict it, set a recipe's task to classify or regress"),
        (NEGATIVES, f"to train on it, set data.columns to {{negative: {name}}}"),
        (SECOND_TEXTS, f"as a pair's second text, it is data.columns: {{text_pair: {name}}}"),
        (TURNS, "if each row is one message, gather them into a list of messages"),
        (ANSWERS, f"to train on it, set data.columns to {{prompt: FIELD, completion: {name}}}"),
        (INSTRUCTIONS - {"system"}, f"as a system prompt, it is data.columns: {{system: {name}}}"),
    ):
        if name in names:
            return advice
    if can_be_input and name not in REASONING:
        return f"to join it to the prompt, set data.columns to {{input: {name}}}"
    return "if the model is to see it, write it into the row's text or messages"
