"""Reading a tokenizer from GGUF metadata."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from gguf import TokenType

from engine.errors import InputError
from engine.formats.gguf import vocabulary
from engine.formats.gguf.pre_tokenizers import ALIASES, PRE_TOKENIZERS
from engine.formats.gguf.templates import read_template
from engine.formats.gguf.vocabulary import NAME, PHI3_NAME, PREFIX, SPACE, SPECIAL_KEYS, STOP_KEYS
from engine.formats.gguf.wordpiece import wordpiece_definition
from engine.formats.tokenizer import AddedToken, SavedTemplate

ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
ADDS_BOS = ("llama-bpe", "tekken")  # the pre-tokenizers for which add_bos_token defaults to true
OFFSETS = {"trim_offsets": False}


class GgufTokenizer:
    """The tokenizer in a GGUF file, rebuilt for `tokenizers` to behave as it does in llama.cpp."""

    has_token_types = False

    def __init__(self, metadata: Mapping[str, Any], file: Path):
        self.file = file
        self.fields = {k.removeprefix(PREFIX): v for k, v in metadata.items() if PREFIX in k}
        self.pre = ALIASES.get(name := str(self.fields.get("pre")), name)
        tokens = self.fields.get("tokens")
        self.tokens: list[str] = tokens if isinstance(tokens, list) else []
        valid = range(len(self.tokens))
        ids = {key: x for key, x in self.fields.items() if type(x) is int and x in valid}
        self.special = {x: self.tokens[ids[key]] for x, key in SPECIAL_KEYS.items() if key in ids}
        self.stop_ids: list[int] = [ids[key] for key in STOP_KEYS if key in ids]
        self.template = read_template(metadata, file)
        self.is_phi3 = bool(PHI3_NAME.search(str(metadata.get(NAME))))

    def with_template(self, template: SavedTemplate | None) -> Self:
        other = copy.copy(self)
        other.template = template
        return other

    @property
    def definition(self) -> str:
        try:
            return json.dumps(self._definition())
        except (LookupError, TypeError, ValueError) as error:
            message = f"its tokenizer is damaged or incomplete: {error}"
            raise InputError(message, self.file) from None

    def _definition(self) -> dict[str, Any]:
        if self.fields["model"] == "bert":
            return wordpiece_definition(self.tokens, self.fields)
        typed = list(enumerate(zip(self.tokens, self.fields["token_type"], strict=True)))
        added = [
            {"id": i, **AddedToken(i, text, special=kind != TokenType.USER_DEFINED).fields()}
            | {"rstrip": vocabulary.has_rstrip(text, self.is_phi3)}
            for i, (text, kind) in typed
            if kind in ADDED_TYPES
        ]
        vocab = {text: i for i, (text, kind) in typed if kind != TokenType.UNUSED}
        model = {"type": "BPE", "vocab": vocab}
        match self.fields["model"], self.pre:
            case "gpt2", name if name in PRE_TOKENIZERS:
                parts = self._byte_level(model, name)
            case "llama", _:
                adds_space = bool(self.fields.get("add_space_prefix", True))
                parts = _sentencepiece(model, self._merges_by_score(vocab), adds_space)
            case "gemma4", _:
                parts = _sentencepiece(model, self._merges(), adds_space=False)
            case kind, name:
                raise InputError(f"its tokenizer ({kind}, {name}) is not supported", self.file)
        processor = self._post_processor()
        return {"version": "1.0", "added_tokens": added, "post_processor": processor, **parts}

    def _byte_level(self, model: dict[str, Any], name: str) -> dict[str, Any]:
        steps, ignore_merges = PRE_TOKENIZERS[name]
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [x | OFFSETS for x in steps]},
            "model": model | {"merges": self._merges(), "ignore_merges": ignore_merges},
            "decoder": steps[-1] | OFFSETS,
        }

    def _merges(self) -> list[list[str]]:
        return [merge.split(" ") for merge in self.fields["merges"]]

    def _merges_by_score(self, vocab: Mapping[str, int]) -> list[list[str]]:
        scored = zip(self.fields["scores"], self.fields["token_type"], self.tokens, strict=True)
        ranked = sorted((x for x in scored if x[1] == TokenType.NORMAL), key=lambda x: -x[0])
        return [list(x) for _, _, text in ranked for x in vocabulary.merge_pairs(text, vocab)]

    def _post_processor(self) -> dict[str, Any] | None:
        by_default = self.fields["model"] in ("llama", "gemma4") or self.pre in ADDS_BOS
        if not self.fields.get("add_bos_token", by_default):
            return None
        bos, token = self.special["bos_token"], self.fields["bos_token_id"]
        opening = {"SpecialToken": {"id": bos, "type_id": 0}}
        pieces = [opening, {"Sequence": {"id": "A", "type_id": 0}}]
        return {
            "type": "TemplateProcessing",
            "single": pieces,
            "pair": pieces,
            "special_tokens": {bos: {"id": bos, "ids": [token], "tokens": [bos]}},
        }


def _sentencepiece(
    model: dict[str, Any], merges: list[list[str]], adds_space: bool
) -> dict[str, Any]:
    decoders = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(adds_space), "stop": 0},
    ]
    normalizers = [*[vocabulary.PREPEND_SPACE] * adds_space, vocabulary.REPLACE_SPACES]
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model | {"merges": merges, "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
