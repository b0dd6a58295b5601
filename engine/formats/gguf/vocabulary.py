"""A tokenizer as GGUF metadata."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gguf import TokenType

from engine.errors import InputError
from engine.formats.gguf.splitting import Step, identify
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
ADD_SPACE = {"type": "Prepend", "prepend": SPACE}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
MERGES_CHECKED = 2000
# In a file with such a name, llama.cpp has the added tokens take the spaces after them, as
# Phi-3's do. It spares these three, and fails unless they and </s> are all there.
PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
PHI3_SPARED = ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    """`metadata` is for the file, and `doubts` says where llama.cpp will differ all the same."""

    def __init__(
        self, saved: SavedTokenizer, size: int, opening_ids: Sequence[int], stop_ids: Sequence[int]
    ):
        self.file, self.definition = saved.file, json.loads(saved.definition)
        self.model: dict[str, Any] = self.definition["model"]
        self.doubts: list[str] = []
        if "merges" not in self.model:
            raise self._refusal(f"its model is {self.model.get('type')}, not BPE")
        for option in ("continuing_subword_prefix", "end_of_word_suffix", "dropout"):
            if self.model.get(option):
                raise self._refusal(f"it sets {option}")
        added = self.definition.get("added_tokens", [])
        self.ids: dict[str, int] = self.model["vocab"] | {x["content"]: x["id"] for x in added}
        # An added token that the model has no row for, such as a late <pad>, cannot be kept.
        self.ids = {text: token for text, token in self.ids.items() if token < size}
        if len(self.ids) < len(self.model["vocab"]):
            raise self._refusal(f"it has more tokens than the model's {size:,}")

        tokens, self.types = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED.value] * size
        normal = TokenType.NORMAL.value
        for text, token in self.ids.items():
            tokens[token], self.types[token] = text, normal
        # Gemma lists its runs of spaces as added tokens, but only its merges ever make them.
        merged = self.model["vocab"]
        added = [x for x in added if x["content"].strip(SPACE) or x["content"] not in merged]
        for token in (x for x in added if x["id"] < size):
            control = token["special"] or re.fullmatch(r"<\|.+\|>", token["content"])
            self.types[token["id"]] = (
                TokenType.CONTROL if control else TokenType.USER_DEFINED
            ).value
        self.is_phi3 = self.ids.keys() >= {*PHI3_SPARED, "</s>"} and any(x["rstrip"] for x in added)
        self._doubt_spaces(
            lambda x: (
                x["lstrip"]
                or x["single_word"]
                or x["rstrip"] != takes_spaces(x["content"], self.is_phi3)
            )
        )

        steps = _steps(self.definition.get("pre_tokenizer"))
        is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        fields = self._byte_level(steps) if is_byte_level else self._sentencepiece(steps, tokens)
        fields |= {"tokens": tokens, "token_type": self.types}
        fields |= self._special_ids(saved, opening_ids, stop_ids)
        self.metadata = {PREFIX + key: value for key, value in fields.items()}

    def model_name(self, name: str) -> str:
        """The name, changed if llama.cpp would take it to mean another tokenizer."""
        if not self.is_phi3:
            return PHI3_NAME.sub(r"\1_\2", name)
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"

    def _byte_level(self, steps: list[Step]) -> dict[str, Any]:
        # NFC changes only text whose accents are separate characters.
        if others := [x for x in _steps(self.definition.get("normalizer")) if x["type"] != "NFC"]:
            raise self._refusal(f"it normalizes text with {others[0]['type']}")
        name = identify(steps, bool(self.model.get("ignore_merges")))
        if name is None:
            raise self._refusal(
                f"its pre-tokenizer is not one we can identify: {json.dumps(steps)}"
            )
        merges = [x if isinstance(x, str) else " ".join(x) for x in self.model["merges"]]
        if not merges:
            raise self._refusal("it has no merges")
        return {"model": "gpt2", "pre": name, "merges": merges}

    def _sentencepiece(self, steps: list[Step], tokens: list[str]) -> dict[str, Any]:
        # Once spaces are marked, splitting at spaces does nothing.
        steps = [step for step in steps if step.get("pattern") != MARK_SPACES["pattern"]]
        match _steps(self.definition.get("normalizer")), steps:
            case normalizers, [] if normalizers in ([MARK_SPACES], [ADD_SPACE, MARK_SPACES]):
                adds_space = ADD_SPACE in normalizers
                if adds_space:  # such a token is then found only with a space before it
                    self._doubt_spaces(lambda token: token["normalized"])
            case [], [{"type": "Metaspace", "replacement": "▁", "split": False} as metaspace]:
                adds_space = metaspace["prepend_scheme"] != "never"
                if metaspace["prepend_scheme"] == "first":
                    self.doubts.append(
                        "llama.cpp will add a space after each special token, "
                        "which this tokenizer does only at the start of a text"
                    )
            case found:
                raise self._refusal(
                    f"its pre-tokenizer is not one we can identify: {json.dumps(found)}"
                )
        bytes_ = [self.ids.get(f"<0x{byte:02X}>") for byte in range(256)]
        if not self.model.get("byte_fallback") or None in bytes_:
            raise self._refusal("it does not fall back to bytes for characters that it lacks")
        for token in bytes_:
            self.types[token or 0] = TokenType.BYTE.value
        if self.model.get("unk_token") in self.ids:
            self.types[self.ids[self.model["unk_token"]]] = TokenType.UNKNOWN.value

        # llama.cpp joins whichever neighbours make the token with the highest score.
        merges = [tuple(x.split(" ") if isinstance(x, str) else x) for x in self.model["merges"]]
        order = list(dict.fromkeys(left + right for left, right in merges))
        scores = [-float(len(order))] * len(tokens)
        for rank, text in enumerate(order):
            scores[self.ids[text]] = -float(rank)
        known, vocabulary = set(merges), self.model["vocab"]
        if any(x not in known for text in order[:MERGES_CHECKED] for x in halves(text, vocabulary)):
            self.doubts.append(
                "SentencePiece did not make this BPE: llama.cpp may split words otherwise"
            )
        return {
            "model": "llama",
            "pre": "default",
            "scores": scores,
            "add_space_prefix": adds_space,
        }

    def _special_ids(
        self, saved: SavedTokenizer, opening_ids: Sequence[int], stop_ids: Sequence[int]
    ) -> dict[str, Any]:
        if len(opening_ids) > 1:
            raise self._refusal("it starts a text with more than one token")
        texts = {key: saved.special.get(name) for name, key in SPECIAL_KEYS.items()}
        fields = {key: self.ids[text] for key, text in texts.items() if text in self.ids}
        fields |= {"bos_token_id": opening_ids[0]} if opening_ids else {}
        if not stop_ids:
            raise self._refusal(
                "it has no end-of-text token, so llama.cpp would assume a wrong one"
            )
        if len(stop_ids) > len(STOP_KEYS):
            self.doubts.append(f"GGUF holds 3 of the model's {len(stop_ids)} stop tokens")
        fields |= zip(STOP_KEYS, stop_ids, strict=False)
        return fields | {"add_bos_token": bool(opening_ids)}

    def _doubt_spaces(self, is_odd: Callable[[dict[str, Any]], bool]) -> None:
        if token := next(filter(is_odd, self.definition.get("added_tokens", [])), None):
            self.doubts.append(
                f"llama.cpp will treat the spaces around {token['content']} otherwise"
            )

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"this tokenizer cannot go in a GGUF file: {cause}", self.file)


def takes_spaces(added_token: str, is_phi3: bool) -> bool:
    """Whether llama.cpp drops the whitespace that follows the token."""
    return is_phi3 and added_token not in PHI3_SPARED


def halves(text: str, vocabulary: Any) -> Iterator[tuple[str, str]]:
    """The ways to make a token of two others."""
    pairs = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
    return (pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary)


def _steps(component: Step | None) -> list[Step]:
    """Of a normalizer or a pre-tokenizer, however they are nested."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    parts = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]
