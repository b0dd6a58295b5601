"""The built-in metrics of generated answers. Each runs from 0 to 1, and higher is better."""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from engine.data.formats.tool_calls import split_reasoning
from engine.data.values import Fields

ARTICLES = re.compile(r"\b(a|an|the)\b")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # of Chinese and Japanese, which write no spaces
WORD = re.compile(f"[{IDEOGRAPHS}]|[^ {IDEOGRAPHS}]+")


def token_f1(prediction: str, reference: str) -> float:
    """Return SQuAD's F1 of the words in common, without case, punctuation and English articles."""
    ours, theirs = (
        ARTICLES.sub(" ", text.lower().translate(NO_PUNCTUATION)).split()
        for text in (prediction, reference)
    )
    shared = (Counter(ours) & Counter(theirs)).total()
    return 2 * shared / (len(ours) + len(theirs)) if ours or theirs else 1.0


def rouge_l(prediction: str, reference: str) -> float:
    """Return the F1 of the longest common subsequence of words.

    On ASCII text it equals that of rouge-score, which drops the letters of every other script.
    """
    ours, theirs = _words(prediction), _words(reference)
    lengths = [0] * (len(theirs) + 1)  # for the words of `ours` so far, and each start of `theirs`
    for word in ours:
        before = lengths.copy()
        for i, other in enumerate(theirs):
            lengths[i + 1] = before[i] + 1 if word == other else max(before[i + 1], lengths[i])
    return 2 * lengths[-1] / (len(ours) + len(theirs) or 1)


def _words(text: str) -> list[str]:
    letters = unicodedata.normalize("NFC", text.lower())
    return WORD.findall("".join(x if unicodedata.category(x)[0] in "LMN" else " " for x in letters))


def chrf(prediction: str, reference: str) -> float:
    """Return sacreBLEU's chrF of one sentence, divided by 100."""
    from sacrebleu import sentence_chrf  # other runs need not import it

    return float(sentence_chrf(prediction, [reference]).score) / 100


def json_match(prediction: str, reference: str) -> float:
    """Return 1 if both are the same JSON value, whatever their spacing and the order of keys."""
    value = canonical_json(prediction)
    return float(value is not None and value == canonical_json(reference))


def canonical_json(text: str) -> str | None:
    """Return one spelling for all texts of a JSON value, in which 1.0 is 1; None if it is none."""

    def number(digits: str) -> float:
        return int(value) if (value := float(digits)).is_integer() else value

    try:
        return json.dumps(json.loads(text, parse_float=number, parse_constant=int), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def matching_calls(made: Sequence[Fields], expected: Sequence[Fields]) -> int:
    """Return how many of a turn's tool calls have the name and the arguments of an expected one."""

    def counted(calls: Sequence[Fields]) -> Counter[Any]:
        return Counter(canonical_json(json.dumps(x["function"], default=str)) for x in calls)

    return (counted(made) & counted(expected)).total()


def without_reasoning(metric: Callable[[str, str], float]) -> Callable[[str, str], float]:
    return lambda *texts: metric(*(split_reasoning(text)[1] for text in texts))


TEXT_METRICS: dict[str, Callable[[str, str], float]] = {
    "exact_match": lambda prediction, reference: float(prediction == reference),
    **{x.__name__: without_reasoning(x) for x in (token_f1, rouge_l, chrf, json_match)},
}
TOOL_CALL_MATCH, SAME_ANSWERS = "tool_call_match", "same_answers"
BUILT_IN_METRICS = (*TEXT_METRICS, TOOL_CALL_MATCH)
