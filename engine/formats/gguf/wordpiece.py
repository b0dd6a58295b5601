"""BERT's WordPiece tokenizer as GGUF metadata, and back.

GGUF marks the pieces that start a word, where BERT marks those that continue one.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import BertWordPieceTokenizer

from engine.errors import InputError
from engine.formats.gguf.vocabulary import PREFIX, SPACE
from engine.formats.tokenizer import SavedTokenizer

CONTINUES = "##"
# llama.cpp spells the second so.
SPECIAL_KEYS = {"cls_token": "bos_token_id", "sep_token": "seperator_token_id"}
SPECIAL_KEYS |= {"unk_token": "unknown_token_id", "pad_token": "padding_token_id"}


def wordpiece_metadata(saved: SavedTokenizer, size: int, token_types: int) -> dict[str, Any]:
    """Return a tokenizer's metadata. llama.cpp always lowers the case and strips accents."""
    definition, problem = json.loads(saved.definition), "this tokenizer cannot go in a GGUF file"
    model, normalizer = definition["model"], definition.get("normalizer") or {}
    steps = normalizer.get("type"), (definition.get("pre_tokenizer") or {}).get("type")
    is_wordpiece = model.get("continuing_subword_prefix") == CONTINUES and "merges" not in model
    if not is_wordpiece or steps != ("BertNormalizer", "BertPreTokenizer"):
        raise InputError(f"{problem}: it is not BERT's WordPiece", saved.file)
    if not normalizer["lowercase"] or normalizer["strip_accents"] is False:
        raise InputError(
            f"{problem}: it keeps case or accents, and llama.cpp would not", saved.file
        )
    added = {token["content"]: token for token in definition.get("added_tokens", [])}
    ids = model["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens, types = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    for text, token in ((text, token) for text, token in ids.items() if token < size):
        tokens[token], types[token] = _gguf_piece(text), TokenType.NORMAL
        if text in added:
            is_special = added[text]["special"]
            tokens[token] = text
            types[token] = TokenType.CONTROL if is_special else TokenType.USER_DEFINED
    special = {name: saved.special.get(name, f"[{name[:3].upper()}]") for name in SPECIAL_KEYS}
    if missing := [text for text in special.values() if text not in ids]:
        raise InputError(f"{problem}: it has no {missing[0]}", saved.file)
    fields = {key: ids[special[name]] for name, key in SPECIAL_KEYS.items()}
    fields |= {"model": "bert", "pre": "default", "token_type_count": max(token_types, 1)}
    fields |= {"tokens": tokens, "token_type": [kind.value for kind in types]}
    return {PREFIX + key: value for key, value in fields.items()}


def wordpiece_definition(tokens: Sequence[str], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tokenizer.json for a file's tokens and its other fields."""
    kinds, vocab = fields["token_type"], dict[str, int]()
    for token, (text, kind) in enumerate(zip(tokens, kinds, strict=True)):
        vocab[_bert_piece(text) if kind == TokenType.NORMAL else text] = token
    special = {name: tokens[fields[key]] for name, key in SPECIAL_KEYS.items() if key in fields}
    tokenizer = BertWordPieceTokenizer(vocab, **special)
    tokenizer.add_tokens([x for i, x in enumerate(tokens) if kinds[i] == TokenType.USER_DEFINED])
    return dict(json.loads(tokenizer.to_str()))


def _is_reserved(text: str) -> bool:
    return text.startswith("[") and text.endswith("]")


def _gguf_piece(text: str) -> str:
    if text.startswith(CONTINUES) and text != CONTINUES:
        return text.removeprefix(CONTINUES)
    return text if _is_reserved(text) else SPACE + text


def _bert_piece(text: str) -> str:
    if text.startswith(SPACE):
        return text.removeprefix(SPACE)
    return text if _is_reserved(text) else CONTINUES + text
