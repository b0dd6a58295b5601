"""A tokenizer's special tokens, as transformers finds them in its files and its class."""

from collections.abc import Mapping
from typing import Any

SPECIAL_MAP = "special_tokens_map.json"
# Any other class rebuilds the tokenizer by its own rules, and can give other ids than the file.
GENERIC_CLASS = "PreTrainedTokenizerFast"
END_OF_TEXT = "<|endoftext|>"
PADS_LEFT = {"padding_side": "left"}
INPUT_NAMES = ["input_ids", "attention_mask"]
WORDPIECE = {f"{x}_token": f"[{x.upper()}]" for x in ("cls", "sep", "pad", "unk", "mask")}
ROBERTA = {f"{x}_token": f"<{x}>" for x in ("pad", "unk", "mask")}
ROBERTA |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
# Each tokenizer class's defaults, keyed by a prefix of its name or of the model_type.
CLASS_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llamatokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | PADS_LEFT,
    "gemma": {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad")} | PADS_LEFT,
    "qwen": dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    "bert": {**WORDPIECE, "model_input_names": [*INPUT_NAMES, "token_type_ids"]},
    "distilbert": WORDPIECE,
    **dict.fromkeys(("roberta", "xlmroberta", "xlm-roberta"), ROBERTA),
}


def special_tokens(
    config: Mapping[str, Any], special_map: Mapping[str, Any], model_type: str
) -> dict[str, str]:
    """Return eos_token and the like. `special_map` wins, unless `config` lists added tokens."""
    files = [special_map, config][:: 1 if "added_tokens_decoder" in config else -1]
    return token_texts({**_class_defaults(config, model_type), **files[0], **files[1]})


def token_texts(config: Mapping[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def class_settings(config: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """Return a tokenizer_config.json with which transformers runs tokenizer.json unchanged."""
    inputs = {"model_input_names": INPUT_NAMES}  # version 4 adds token types
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    return inputs | _class_defaults(config, model_type) | kept | {"tokenizer_class": GENERIC_CLASS}


def _class_defaults(config: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    name = str(config.get("tokenizer_class") or model_type).lower()
    return next((dict(x) for start, x in CLASS_DEFAULTS.items() if name.startswith(start)), {})
