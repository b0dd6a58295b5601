"""Exact match: comparing a model's answers with those in the data."""

import re
from collections.abc import Sequence

from engine.data.encoding import Question


def with_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    if not groups:
        raise ValueError("needs a group, in parentheses, around what is to be compared")
    return pattern


def extracted(text: str, pattern: re.Pattern[str] | None) -> str | None:
    """What exact match compares: the text, or the pattern's first group in it, stripped."""
    if pattern is None:
        return text.strip()
    match = pattern.search(text)
    return match[1].strip() if match and match[1] is not None else None


def share_matching(
    answers: Sequence[str], questions: Sequence[Question], pattern: re.Pattern[str] | None
) -> float:
    pairs = zip(answers, (question.answer or "" for question in questions), strict=True)
    return sum(extracted(a, pattern) == extracted(b, pattern) for a, b in pairs) / len(questions)
