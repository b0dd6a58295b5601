"""What is saved of a tokenizer, and how a Hugging Face folder holds it."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from engine.errors import InputError
from engine.formats.files import read_json, write_json
from engine.formats.huggingface import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from engine.formats.special_tokens import SPECIAL_MAP, class_settings, special_tokens
from engine.formats.template_files import (
    DEFAULT,
    SETTINGS,
    TOOL_USE,
    read_templates,
    write_templates,
)
from engine.formats.text import read_text

DEFINITION = "tokenizer.json"


class SavedTemplate(NamedTuple):
    """A model's chat template, which may be saved as several named ones."""

    source: str  # to render any conversation with
    file: Path
    named: Mapping[str, str] | None = None  # the sources as they are saved, if there are several

    @staticmethod
    def of(sources: Mapping[str, str], file: Path) -> SavedTemplate:
        """As in transformers and llama.cpp, `tool_use` renders conversations that have tools."""
        source = sources[DEFAULT]
        if TOOL_USE in sources:
            with_tools, without = as_block(sources[TOOL_USE]), as_block(source)
            source = f"{{% if tools %}}{with_tools}{{% else %}}{without}{{% endif %}}"
        return SavedTemplate(source, file, sources if len(sources) > 1 else None)

    @property
    def sources(self) -> Mapping[str, str]:
        return self.named or {DEFAULT: self.source}

    def edited(self, edit: Callable[[str], str]) -> SavedTemplate:
        return SavedTemplate.of({name: edit(x) for name, x in self.sources.items()}, self.file)


def as_block(source: str) -> str:
    """A template's source, made to print between two tags just what it prints alone."""
    return "\n" + source.removesuffix("\n") + '{{ "" }}'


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

    def with_template(self, template: SavedTemplate | None) -> SavedTokenizer: ...


class AddedToken(NamedTuple):
    id: int
    content: str
    special: bool

    def fields(self) -> dict[str, Any]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {"content": self.content, **flags, "special": self.special}


@dataclass(frozen=True)
class TokenizerFolder:
    """A folder's tokenizer, perhaps with more tokens, other special tokens or another template."""

    folder: Path
    model_folder: Path
    added: tuple[AddedToken, ...] = ()
    other_template: SavedTemplate | Literal["own"] | None = "own"
    other_special: Mapping[str, str] = field(default_factory=dict)

    def with_template(self, template: SavedTemplate | None) -> TokenizerFolder:
        return self if template == self.template else replace(self, other_template=template)

    def with_special(self, **tokens: str) -> TokenizerFolder:
        return replace(self, other_special={**self.other_special, **tokens})

    @property
    def file(self) -> Path:
        return self._path(DEFINITION)

    @property
    def definition(self) -> str:
        if not self.file.exists():
            raise InputError(f"it has no {DEFINITION}, which text needs", self.folder)
        text = read_text(self.file)
        further = self._further_tokens(text)
        if not further:
            return text
        definition = read_json(self.file)
        definition["added_tokens"] = [*definition.get("added_tokens", []), *further]
        return json.dumps(definition, ensure_ascii=False)

    @cached_property
    def added_tokens(self) -> list[AddedToken]:
        """All tokens that are matched whole, found without parsing the vocabulary."""
        text = read_text(self.file) if self.file.exists() else ""
        with _reading_added_tokens(self.folder):
            entries = [*_listed_tokens(text), *self._further_tokens(text)]
            return [AddedToken(x["id"], x["content"], x["special"]) for x in entries]

    @property
    def special(self) -> dict[str, str]:
        special_map = _optional_json(self._path(SPECIAL_MAP))
        return special_tokens(self.settings, special_map, self._model_type) | {**self.other_special}

    @property
    def pad_id(self) -> int | None:
        pad = self.special.get("pad_token")
        return next((token.id for token in self.added_tokens if token.content == pad), None)

    @cached_property
    def template(self) -> SavedTemplate | None:
        if self.other_template != "own":
            return self.other_template
        found = next(filter(None, map(read_templates, self._folders)), None)
        return SavedTemplate.of(*found) if found else None

    @property
    def stop_ids(self) -> list[int]:
        ids: list[Any] = []
        for name in (GENERATION_CONFIG, CONFIG):
            declared = _optional_json(self.model_folder / name).get("eos_token_id")
            ids += declared if isinstance(declared, list) else [declared]
        return [token for token in ids if type(token) is int]

    def copy_to(self, target: Path) -> None:
        """Save it so that transformers gives the ids and the special tokens that we do."""
        for path in map(self._path, TOKENIZER_FILES):
            if path.is_file():
                shutil.copyfile(path, target / path.name)
            elif path.is_dir():
                shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)
        settings, special = dict(self.settings), self.special
        is_pieced = self.file.parent != self.folder
        if self.added or (is_pieced and self.file.exists()):
            (target / DEFINITION).write_text(self.definition, encoding="utf-8")
            if listed := settings.get("added_tokens_decoder"):
                settings["added_tokens_decoder"] = listed | {
                    str(x.id): x.fields() for x in self.added
                }
        if self.other_template != "own" or is_pieced:
            settings.pop("chat_template", None)
            write_templates(target, self.template.sources if self.template else {})
        if self.file.exists():
            settings = class_settings(settings, self._model_type) | special
        if self.other_special and (path := target / SPECIAL_MAP).exists():
            write_json(path, read_json(path) | special)
        if settings != self.settings:
            write_json(target / SETTINGS, settings)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return _optional_json(self._path(SETTINGS))

    @property
    def _model_type(self) -> str:
        return str(_optional_json(self.model_folder / CONFIG).get("model_type"))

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

    def _further_tokens(self, definition: str) -> list[dict[str, Any]]:
        """Added tokens that only the other files list, as transformers loads them; then ours."""
        with _reading_added_tokens(self.folder):
            older = _optional_json(self._path("added_tokens.json"))
            declared = {token: {"content": text} for text, token in older.items()}
            declared |= {
                int(k): x for k, x in self.settings.get("added_tokens_decoder", {}).items()
            }
            known = {x["content"] for x in _listed_tokens(definition)}
            missing = {token: x for token, x in declared.items() if x["content"] not in known}
            defaults = AddedToken(0, "", False).fields()
            further = [{**defaults, **missing[token], "id": token} for token in sorted(missing)]
        return [*further, *({"id": x.id, **x.fields()} for x in self.added)]


def _listed_tokens(definition: str) -> Any:
    """A definition's added tokens. Parsing all of a large one would slow every start."""
    found = re.search(r'"added_tokens"\s*:\s*', definition)
    return json.JSONDecoder().raw_decode(definition, found.end())[0] if found else []


@contextmanager
def _reading_added_tokens(folder: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"its added tokens are not readable: {error!r}", folder) from None


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
