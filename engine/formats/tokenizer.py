"""What is saved of a tokenizer, and how a Hugging Face folder holds it."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from engine.errors import InputError
from engine.formats.files import read_json, write_json
from engine.formats.huggingface import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from engine.formats.text import read_text

DEFINITION, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


class SavedTemplate(NamedTuple):
    source: str
    file: Path


class SavedTokenizer(Protocol):
    @property
    def file(self) -> Path: ...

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


class AddedToken(NamedTuple):
    id: int
    content: str
    special: bool

    def fields(self) -> dict[str, Any]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {"content": self.content, **flags, "special": self.special}


@dataclass(frozen=True)
class TokenizerFolder:
    """A folder's tokenizer, perhaps with more tokens or another template."""

    folder: Path
    model_folder: Path
    added: tuple[AddedToken, ...] = ()
    other_template: SavedTemplate | Literal["own"] | None = "own"

    def with_template(self, template: SavedTemplate | None) -> "TokenizerFolder":
        return replace(self, other_template=template)

    @property
    def file(self) -> Path:
        return self._path(DEFINITION)

    @property
    def definition(self) -> str:
        if not self.file.exists():
            raise InputError(f"it has no {DEFINITION}, which text needs", self.folder)
        text = read_text(self.file)
        further = [
            *self._declared_elsewhere(text),
            *({"id": x.id, **x.fields()} for x in self.added),
        ]
        if not further:
            return text
        definition = read_json(self.file)
        definition["added_tokens"] = [*definition.get("added_tokens", []), *further]
        return json.dumps(definition, ensure_ascii=False)

    @property
    def special(self) -> dict[str, str]:
        older = _optional_json(self._path("special_tokens_map.json"))
        special = _special_tokens(older) | _special_tokens(self._settings)
        if not special and _optional_json(self.model_folder / CONFIG).get("model_type") == "gpt2":
            return dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")  # its files omit them
        return special

    @cached_property
    def template(self) -> SavedTemplate | None:
        if self.other_template != "own":
            return self.other_template
        for folder in self._folders:
            if (path := folder / TEMPLATE).exists():
                return SavedTemplate(read_text(path), path)
            source = _optional_json(folder / SETTINGS).get("chat_template")
            if isinstance(source, list):
                source = next(
                    (x.get("template") for x in source if x.get("name") == "default"), None
                )
            if source:
                return SavedTemplate(str(source), folder / SETTINGS)
        return None

    @property
    def stop_ids(self) -> list[int]:
        ids: list[Any] = []
        for name in (GENERATION_CONFIG, CONFIG):
            declared = _optional_json(self.model_folder / name).get("eos_token_id")
            ids += declared if isinstance(declared, list) else [declared]
        return [token for token in ids if type(token) is int]

    def copy_to(self, target: Path) -> None:
        for name in TOKENIZER_FILES:
            if self._path(name).exists():
                shutil.copyfile(self._path(name), target / name)
        settings = dict(self._settings)
        is_pieced = self.file.parent != self.folder
        if self.added or (is_pieced and self.file.exists()):
            (target / DEFINITION).write_text(self.definition, encoding="utf-8")
            if listed := settings.get("added_tokens_decoder"):
                settings["added_tokens_decoder"] = listed | {
                    str(x.id): x.fields() for x in self.added
                }
        if self.other_template != "own" or is_pieced:
            settings.pop("chat_template", None)
            (target / TEMPLATE).unlink(missing_ok=True)
            if self.template:
                (target / TEMPLATE).write_text(self.template.source, encoding="utf-8")
        if settings != self._settings:
            write_json(target / SETTINGS, settings)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return _optional_json(self._path(SETTINGS))

    @property
    def _folders(self) -> list[Path]:
        """An adapter without a whole tokenizer has the rest from its base."""
        return (
            [self.folder]
            if (self.folder / DEFINITION).exists()
            else [self.folder, self.model_folder]
        )

    def _path(self, name: str) -> Path:
        return next((x / name for x in self._folders if (x / name).exists()), self.folder / name)

    def _declared_elsewhere(self, definition: str) -> list[dict[str, Any]]:
        """Added tokens that only the other files list, which transformers adds as it loads."""
        try:
            older = _optional_json(self._path("added_tokens.json"))
            declared = {token: {"content": text} for text, token in older.items()}
            declared |= {
                int(k): x for k, x in self._settings.get("added_tokens_decoder", {}).items()
            }
            # Parsing all of a large definition would slow every start.
            found = re.search(r'"added_tokens"\s*:\s*', definition)
            own = json.JSONDecoder().raw_decode(definition, found.end())[0] if found else []
            known, defaults = {x["content"] for x in own}, AddedToken(0, "", False).fields()
            missing = {token: x for token, x in declared.items() if x["content"] not in known}
            return [{**defaults, **missing[token], "id": token} for token in sorted(missing)]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"its added tokens are not readable: {error!r}", self.folder) from None


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in named.items()
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}
