"""The pre-tokenizers for byte-level BPE that llama.cpp knows, under its names for them."""

from typing import Any, NamedTuple

Step = dict[str, Any]  # of a pre-tokenizer, in the JSON of the tokenizers library

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = (CONTRACTION, LEAD + r"\p{L}+")
CASED_WORDS = (f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*")
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
PUNCT, PUNCT_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
MARKED_WORDS = (CONTRACTION, LEAD + r"[\p{L}\p{M}]+")  # with their combining marks
UNMARKED_PUNCT = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
SPACES = (r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+")


class PreTokenizer(NamedTuple):
    """The steps that split text into words before BPE."""

    steps: list[Step]
    ignore_merges: bool = False  # whether a word that is in the vocabulary skips BPE


def _byte_level(use_regex: bool, add_prefix_space: bool = False) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "use_regex": use_regex}


def _regex_split(*alternatives: str) -> list[Step]:
    pattern = {"Regex": "|".join([*alternatives, *SPACES])}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(False)]


PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer([_byte_level(True)]),
    "smollm": PreTokenizer([{"type": "Digits", "individual_digits": True}, _byte_level(True)]),
    "llama-bpe": PreTokenizer(_regex_split(*WORDS, DIGITS, PUNCT), ignore_merges=True),
    "dbrx": PreTokenizer(_regex_split(*WORDS, DIGITS, PUNCT)),
    "qwen2": PreTokenizer(_regex_split(*WORDS, DIGIT, PUNCT)),
    "qwen35": PreTokenizer(_regex_split(*MARKED_WORDS, DIGIT, UNMARKED_PUNCT)),
    "tekken": PreTokenizer(_regex_split(*CASED_WORDS, DIGIT, PUNCT_SLASH), ignore_merges=True),
    "gpt-4o": PreTokenizer(
        _regex_split(*(f"{word}{CONTRACTION}?" for word in CASED_WORDS), DIGITS, PUNCT_SLASH)
    ),
}
# Other names that llama.cpp's converter writes for the same steps.
ALIASES = {"lfm2": "llama-bpe"}


def identify(steps: list[Step], ignore_merges: bool) -> str | None:
    """Return llama.cpp's name for a pre-tokenizer (`tokenizer.ggml.pre`), or None if unknown."""
    found = PreTokenizer([_canonical(step) for step in steps], ignore_merges)
    if found.steps == PRE_TOKENIZERS["gpt-4o"].steps:  # whose merges reach each of its words
        return "gpt-4o"
    return next((name for name, known in PRE_TOKENIZERS.items() if known == found), None)


def _canonical(step: Step) -> Step:
    match step:
        case {"type": "ByteLevel"}:
            return _byte_level(step.get("use_regex", True), step["add_prefix_space"])
        case {"type": "Split", "behavior": "Removed", "invert": True}:
            # These patterns match everything, so there is nothing between matches to remove.
            return step | {"behavior": "Isolated", "invert": False}
    return step
