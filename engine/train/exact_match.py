"""What is compared of a model's answers and those in the data, and how long they may be."""

from collections.abc import Sequence

from engine.data.formats import harmony
from engine.data.tokenization.example_tokenizer import ExampleTokenizer, Question
from engine.errors import InputError
from engine.patterns import group_count, search

USUAL_NEW_TOKENS = 256


def checked_pattern(pattern: str, groups: int = 0) -> str:
    """Return a regular expression that has at least that many groups, or raise ValueError."""
    try:
        found = group_count(pattern)
    except InputError as error:
        raise ValueError(f"should be a regular expression ({error.message})") from None
    if found < groups:
        raise ValueError("needs a group, in parentheses, around what is to be compared")
    return pattern


def with_group(pattern: str) -> str:
    return checked_pattern(pattern, groups=1)


def extracted(text: str, pattern: str | None) -> str | None:
    """Return what exact match compares: the text or the pattern's first group, stripped.

    Of an answer in Harmony that calls no tool, the text is its final channel.
    """
    if (answer := harmony.parse(text)) and not answer.calls:
        text = answer.content
    first, *_ = [text] if pattern is None else search(pattern, text) or [None]
    return None if first is None else first.strip()


def enough_new_tokens(questions: Sequence[Question], tokenizer: ExampleTokenizer) -> int:
    """Return the default `max_new_tokens`: 256, or 1.5 times the longest reference if more."""
    longest = max(len(tokenizer.raw.encode(x.answer or "")[0]) for x in questions)
    return max(USUAL_NEW_TOKENS, longest * 3 // 2)
