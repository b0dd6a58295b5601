"""A model's tokenizer, with its chat template and special tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from engine.data.template import ChatTemplate
from engine.errors import InputError
from engine.formats.files import read_json, read_text


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


class Tokenizer:
    def __init__(self, folder: Path):
        path = folder / "tokenizer.json"
        if not path.exists():
            raise InputError("it has no tokenizer.json, which text needs", folder)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"not a readable tokenizer: {error}", path) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        sample = self._tokenizer.encode("a")
        self.opening_ids: list[int] = sample.ids[: [*sample.special_tokens_mask, 0].index(0)]
        # Post-processing only adds those tokens, and trims the offsets that spans are matched by.
        self._tokenizer.post_processor = None
        added = self._tokenizer.get_added_tokens_decoder()
        self.marker_ids = {token for token, details in added.items() if details.special}

        config = _optional_json(folder / "tokenizer_config.json")
        special = _special_tokens(
            _optional_json(folder / "special_tokens_map.json")
        ) | _special_tokens(config)
        self.eos_id: int | None = self._tokenizer.token_to_id(special.get("eos_token", ""))
        if self.eos_id is not None:
            self.marker_ids.add(self.eos_id)
        self.template = _chat_template(folder, config, special)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, with nothing added, and the characters that each covers."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: Sequence[int], *, markers: bool = False) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not markers))


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in named.items()
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _chat_template(
    folder: Path, config: dict[str, Any], special: dict[str, str]
) -> ChatTemplate | None:
    if (path := folder / "chat_template.jinja").exists():
        return ChatTemplate(read_text(path), special, path)
    source = config.get("chat_template")
    if isinstance(source, list):
        source = next((x.get("template") for x in source if x.get("name") == "default"), None)
    return ChatTemplate(str(source), special, folder / "tokenizer_config.json") if source else None
