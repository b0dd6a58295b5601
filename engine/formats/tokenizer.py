"""What is saved of a tokenizer, and how a Hugging Face folder holds it."""

import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from engine.errors import InputError
from engine.formats.files import read_json, read_text, write_json
from engine.formats.huggingface import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES

DEFINITION, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


class SavedTemplate(NamedTuple):
    source: str
    file: Path


class SavedTokenizer(Protocol):
    file: Path

    @property
    def definition(self) -> str:
        """In the JSON of the tokenizers library."""

    @property
    def special(self) -> Mapping[str, str]:
        """The texts of bos_token, eos_token and the like."""

    @property
    def template(self) -> SavedTemplate | None: ...

    @property
    def stop_ids(self) -> list[int]:
        """Those that the model declares."""


class TokenizerFolder:
    def __init__(self, folder: Path, model_folder: Path):
        self.folder, self.model_folder, self.file = folder, model_folder, folder / DEFINITION

    @property
    def definition(self) -> str:
        if not self.file.exists():
            raise InputError(f"it has no {DEFINITION}, which text needs", self.folder)
        return read_text(self.file)

    @property
    def special(self) -> dict[str, str]:
        older = _optional_json(self.folder / "special_tokens_map.json")
        return _special_tokens(older) | _special_tokens(self._settings)

    @cached_property
    def template(self) -> SavedTemplate | None:
        if (path := self.folder / TEMPLATE).exists():
            return SavedTemplate(read_text(path), path)
        source = self._settings.get("chat_template")
        if isinstance(source, list):
            source = next((x.get("template") for x in source if x.get("name") == "default"), None)
        return SavedTemplate(str(source), self.folder / SETTINGS) if source else None

    @property
    def stop_ids(self) -> list[int]:
        ids: list[Any] = []
        for name in (GENERATION_CONFIG, CONFIG):
            declared = _optional_json(self.model_folder / name).get("eos_token_id")
            ids += declared if isinstance(declared, list) else [declared]
        return [token for token in ids if type(token) is int]

    def copy_to(self, target: Path, template: str | None = None) -> None:
        """`template` replaces its own."""
        for name in TOKENIZER_FILES:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, target / name)
        if template is not None:
            (target / TEMPLATE).write_text(template, encoding="utf-8")
            write_json(
                target / SETTINGS, {k: v for k, v in self._settings.items() if k != "chat_template"}
            )

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return _optional_json(self.folder / SETTINGS)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in named.items()
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}
