"""Converting a Hugging Face tokenizer to GGUF metadata."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gguf import TokenType

from engine.errors import InputError
from engine.formats.gguf.pre_tokenizers import Step, identify
from engine.formats.tokenizer import SavedTokenizer

PREFIX, NAME = "tokenizer.ggml.", "general.name"
SPECIAL_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
SPACE = "▁"  # as SentencePiece writes it
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
MERGES_CHECKED = 2000
UNKNOWN_STEPS = "its pre-tokenizer is not one we can identify"
# If a model's name matches, llama.cpp sets rstrip on its added tokens, as Phi-3 does. It exempts
# these three, and fails unless they and </s> are all in the vocabulary.
PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
PHI3_NO_RSTRIP = ("<unk>", "<s>", "<|endoftext|>")

# llama-server hides control tokens from its parser, which needs these of Gemma 4's.
GEMMA4_TAGS = ("channel", "tool_call", "tool_response")
VISIBLE_TOKENS = {'<|"|>', *(tag for x in GEMMA4_TAGS for tag in (f"<|{x}>", f"<{x}|>"))}


class Vocabulary:
    """A tokenizer as GGUF `metadata`, with `warnings` of where llama.cpp will still differ."""

    def __init__(
        self, saved: SavedTokenizer, size: int, bos_ids: Sequence[int], stop_ids: Sequence[int]
    ):
        self.file, self.definition = saved.file, json.loads(saved.definition)
        self.model: dict[str, Any] = self.definition["model"]
        self.warnings: list[str] = []
        if "merges" not in self.model:
            raise self._error(f"its model is {self.model.get('type')}, not BPE")
        for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
            if self.model.get(option):
                raise self._error(f"it sets {option}")
        added = self.definition.get("added_tokens", [])
        self.ids: dict[str, int] = self.model["vocab"] | {x["content"]: x["id"] for x in added}
        # An added token without an embedding, such as a <pad> added later, cannot be kept.
        self.ids = {text: token for text, token in self.ids.items() if token < size}
        if len(self.ids) < len(self.model["vocab"]):
            raise self._error(f"it has more tokens than the model's {size:,}")

        tokens, self.types = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED.value] * size
        normal = TokenType.NORMAL.value
        for text, token in self.ids.items():
            tokens[token], self.types[token] = text, normal
        # Gemma lists its runs of spaces as added tokens, but only its merges ever make them.
        merged = self.model["vocab"]
        added = [x for x in added if x["content"].strip(SPACE) or x["content"] not in merged]
        for token in (x for x in added if x["id"] < size):
            control = token["special"] or re.fullmatch(r"<\|.+\|>", token["content"])
            is_hidden = control and token["content"] not in VISIBLE_TOKENS
            kind = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
            self.types[token["id"]] = kind.value
        any_rstrip = any(x["rstrip"] for x in added)
        self.is_phi3 = self.ids.keys() >= {*PHI3_NO_RSTRIP, "</s>"} and any_rstrip
        self._warn_of_spaces(self._strips_differently)

        steps = _steps(self.definition.get("pre_tokenizer"))
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        fields = self._byte_level(steps) if is_byte_level else self._sentencepiece(steps, tokens)
        fields |= {"tokens": tokens, "token_type": self.types}
        fields |= self._special_ids(saved, bos_ids, stop_ids)
        self.metadata = {PREFIX + key: value for key, value in fields.items()}

    def model_name(self, name: str) -> str:
        """Return `name`, adjusted so that llama.cpp applies its Phi-3 rules only to Phi-3."""
        if not self.is_phi3:
            return PHI3_NAME.sub(r"\1_\2", name)
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"

    def _byte_level(self, steps: list[Step]) -> dict[str, Any]:
        # NFC changes only text whose accents are separate characters.
        if others := [x for x in _steps(self.definition.get("normalizer")) if x["type"] != "NFC"]:
            raise self._error(f"it normalizes text with {others[0]['type']}")
        name = identify(steps, bool(self.model.get("ignore_merges")))
        if name is None:
            raise self._error(f"{UNKNOWN_STEPS}: {json.dumps(steps)}")
        merges = [x if isinstance(x, str) else " ".join(x) for x in self.model["merges"]]
        if not merges:
            raise self._error("it has no merges")
        return {"model": "gpt2", "pre": name, "merges": merges}

    def _sentencepiece(self, steps: list[Step], tokens: list[str]) -> dict[str, Any]:
        # Once spaces are replaced, splitting at spaces does nothing.
        steps = [step for step in steps if step.get("pattern") != REPLACE_SPACES["pattern"]]
        match _steps(self.definition.get("normalizer")), steps:
            case norm, [] if norm in ([REPLACE_SPACES], [PREPEND_SPACE, REPLACE_SPACES]):
                adds_space = PREPEND_SPACE in norm
                if adds_space:  # such a token is then found only with a space before it
                    self._warn_of_spaces(lambda token: token["normalized"])
            case [], [{"type": "Metaspace", "replacement": "▁", "split": False} as metaspace]:
                adds_space = metaspace["prepend_scheme"] != "never"
                if metaspace["prepend_scheme"] == "first":
                    change = "llama.cpp will add a space after each special token"
                    note = f"{change}, which this tokenizer does only at the start of a text"
                    self.warnings.append(note)
            case unknown:
                raise self._error(f"{UNKNOWN_STEPS}: {json.dumps(unknown)}")
        bytes_ = [self.ids.get(f"<0x{byte:02X}>") for byte in range(256)]
        if not self.model.get("byte_fallback") or None in bytes_:
            raise self._error("it does not fall back to bytes for characters that it lacks")
        for token in bytes_:
            self.types[token or 0] = TokenType.BYTE.value
        if self.model.get("unk_token") in self.ids:
            self.types[self.ids[self.model["unk_token"]]] = TokenType.UNKNOWN.value

        # llama.cpp joins whichever neighbors make the token with the highest score.
        merges = [tuple(x.split(" ") if isinstance(x, str) else x) for x in self.model["merges"]]
        order = list(dict.fromkeys(left + right for left, right in merges))
        scores = [-float(len(order))] * len(tokens)
        for rank, text in enumerate(order):
            scores[self.ids[text]] = -float(rank)
        known, vocab = set(merges), self.model["vocab"]
        if any(x not in known for text in order[:MERGES_CHECKED] for x in merge_pairs(text, vocab)):
            self.warnings.append("this BPE is not SentencePiece's: llama.cpp's tokens may differ")
        fields = {"model": "llama", "pre": "default", "scores": scores}
        return fields | {"add_space_prefix": adds_space}

    def _special_ids(
        self, saved: SavedTokenizer, bos_ids: Sequence[int], stop_ids: Sequence[int]
    ) -> dict[str, Any]:
        if len(bos_ids) > 1:
            raise self._error("it starts a text with more than one token")
        texts = {key: saved.special.get(name) for name, key in SPECIAL_KEYS.items()}
        fields = {key: self.ids[text] for key, text in texts.items() if text in self.ids}
        fields |= {"bos_token_id": bos_ids[0]} if bos_ids else {}
        if not stop_ids:
            raise self._error("it has no end-of-text token, so llama.cpp would assume a wrong one")
        if len(stop_ids) > len(STOP_KEYS):
            self.warnings.append(f"GGUF holds 3 of the model's {len(stop_ids)} stop tokens")
        fields |= zip(STOP_KEYS, stop_ids, strict=False)
        return fields | {"add_bos_token": bool(bos_ids)}

    def _strips_differently(self, token: dict[str, Any]) -> bool:
        rstrip = has_rstrip(token["content"], self.is_phi3)
        return bool(token["lstrip"] or token["single_word"] or token["rstrip"] != rstrip)

    def _warn_of_spaces(self, differs: Callable[[dict[str, Any]], bool]) -> None:
        if token := next(filter(differs, self.definition.get("added_tokens", [])), None):
            text = token["content"]
            self.warnings.append(f"llama.cpp will treat the spaces around {text} differently")

    def _error(self, cause: str) -> InputError:
        return InputError(f"this tokenizer cannot go in a GGUF file: {cause}", self.file)


def has_rstrip(added_token: str, is_phi3: bool) -> bool:
    """Return whether llama.cpp drops the whitespace that follows an added token."""
    return is_phi3 and added_token not in PHI3_NO_RSTRIP


def merge_pairs(text: str, vocabulary: Any) -> Iterator[tuple[str, str]]:
    """Yield each pair of tokens that concatenate to `text`."""
    pairs = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
    return (pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary)


def _steps(component: Step | None) -> list[Step]:
    """Flatten a normalizer or a pre-tokenizer into a list of its steps."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    parts = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]
