"""The ways that llama.cpp knows to split text before byte-level BPE, by its names for them."""

from typing import Any, NamedTuple

Step = dict[str, Any]  # of a pre-tokenizer, in the JSON of the tokenizers library

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = (CONTRACTION, LEAD + r"\p{L}+")
CASED_WORDS = (f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*")
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
MARKS, MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")


class Splitting(NamedTuple):
    steps: list[Step]
    ignore_merges: bool = False  # a word that is a token is taken whole


def _bytes(use_regex: bool) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}


def _matching(*alternatives: str) -> list[Step]:
    pattern = {"Regex": "|".join([*alternatives, *SPACES])}
    return [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        _bytes(False),
    ]


SPLITTINGS = {
    "gpt-2": Splitting([_bytes(True)]),
    "smollm": Splitting([{"type": "Digits", "individual_digits": True}, _bytes(True)]),
    "llama-bpe": Splitting(_matching(*WORDS, DIGITS, MARKS), ignore_merges=True),
    "dbrx": Splitting(_matching(*WORDS, DIGITS, MARKS)),
    "qwen2": Splitting(_matching(*WORDS, DIGIT, MARKS)),
    "tekken": Splitting(_matching(*CASED_WORDS, DIGIT, MARKS_AND_SLASHES), ignore_merges=True),
    "gpt-4o": Splitting(
        _matching(*(f"{word}{CONTRACTION}?" for word in CASED_WORDS), DIGITS, MARKS_AND_SLASHES)
    ),
}


def identify(steps: list[Step], ignore_merges: bool) -> str | None:
    found = Splitting([_essence(step) for step in steps], ignore_merges)
    return next((name for name, known in SPLITTINGS.items() if known == found), None)


def _essence(step: Step) -> Step:
    match step:
        case {"type": "ByteLevel"}:
            return _bytes(step.get("use_regex", True)) | {
                "add_prefix_space": step["add_prefix_space"]
            }
        case {"type": "Split", "behavior": "Removed", "invert": True}:
            # These patterns match everything, so there is nothing between matches to remove.
            return step | {"behavior": "Isolated", "invert": False}
    return step
