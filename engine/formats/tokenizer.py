"""Saved tokenizers and chat templates, and their files in a Hugging Face folder."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

from tokenizers import BertWordPieceTokenizer

from engine.errors import InputError
from engine.formats import template_files
from engine.formats.files import read_json, write_json
from engine.formats.huggingface import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from engine.formats.special_tokens import SPECIAL_MAP, class_settings, special_tokens
from engine.formats.template_files import DEFAULT, TOKENIZER_CONFIG, TOOL_USE
from engine.formats.text import read_text

DEFINITION, WORDPIECE_VOCABULARY = "tokenizer.json", "vocab.txt"


class SavedTemplate(NamedTuple):
    """A model's chat template, which may be saved as several named ones."""

    source: str  # Jinja that renders any conversation
    file: Path
    named: Mapping[str, str] | None = None  # the sources as they are saved, if there are several

    @classmethod
    def of(cls, sources: Mapping[str, str], file: Path) -> Self:
        """Combine named templates. As in transformers and llama.cpp, tools select `tool_use`."""
        source = sources[DEFAULT]
        if TOOL_USE in sources:
            with_tools, without = as_block(sources[TOOL_USE]), as_block(source)
            source = f"{{% if tools %}}{with_tools}{{% else %}}{without}{{% endif %}}"
        return cls(source, file, sources if len(sources) > 1 else None)

    @property
    def sources(self) -> Mapping[str, str]:
        return self.named or {DEFAULT: self.source}

    def edited(self, edit: Callable[[str], str]) -> Self:
        return self.of({name: edit(x) for name, x in self.sources.items()}, self.file)


def as_block(source: str) -> str:
    """Wrap a template's source so that, between two Jinja tags, it prints what it does alone."""
    return "\n" + source.removesuffix("\n") + '{{ "" }}'


class SavedTokenizer(Protocol):
    """The interface of a tokenizer on disk, in a Hugging Face folder or a GGUF file."""

    @property
    def file(self) -> Path: ...

    @property
    def definition(self) -> str:
        """The tokenizer as the text of a tokenizer.json."""

    @property
    def special(self) -> Mapping[str, str]:
        """The texts of bos_token, eos_token and the like."""

    @property
    def template(self) -> SavedTemplate | None: ...

    @property
    def stop_ids(self) -> list[int]:
        """The ids of the stop tokens that the model declares."""

    @property
    def has_token_types(self) -> bool:
        """Whether a model is told which text of a pair each token belongs to."""

    def with_template(self, template: SavedTemplate | None) -> Self: ...


class AddedToken(NamedTuple):
    """An entry of `added_tokens` in tokenizer.json: a token that is matched before BPE."""

    id: int
    content: str
    special: bool

    def fields(self) -> dict[str, Any]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {"content": self.content, **flags, "special": self.special}


@dataclass(frozen=True)
class TokenizerFolder:
    """A tokenizer in a folder, with optional new tokens, special tokens or chat template."""

    folder: Path
    model_folder: Path
    added: tuple[AddedToken, ...] = ()
    template_override: SavedTemplate | Literal["own"] | None = "own"
    special_overrides: Mapping[str, str] = field(default_factory=dict)

    def with_template(self, template: SavedTemplate | None) -> Self:
        return self if template == self.template else replace(self, template_override=template)

    def with_special(self, **tokens: str) -> Self:
        return replace(self, special_overrides={**self.special_overrides, **tokens})

    @property
    def file(self) -> Path:
        paths = [self._path(name) for name in (DEFINITION, WORDPIECE_VOCABULARY)]
        return next(filter(Path.exists, paths), paths[0])

    @property
    def definition(self) -> str:
        if not self.file.exists():
            raise InputError(f"it has no {DEFINITION}, which text input needs", self.folder)
        if not (extra := self._extra_tokens(text := self._saved_definition())):
            return text
        definition = read_json(self.file) if self.file.name == DEFINITION else json.loads(text)
        definition["added_tokens"] = [*definition.get("added_tokens", []), *extra]
        return json.dumps(definition, ensure_ascii=False)

    @cached_property
    def added_tokens(self) -> list[AddedToken]:
        """All of the added tokens, found without parsing the vocabulary."""
        text = self._saved_definition() if self.file.exists() else ""
        with _reading_added_tokens(self.folder):
            entries = [*_listed_tokens(text), *self._extra_tokens(text)]
            return [AddedToken(x["id"], x["content"], x["special"]) for x in entries]

    @property
    def special(self) -> dict[str, str]:
        special_map = _optional_json(self._path(SPECIAL_MAP))
        saved = special_tokens(self.settings, special_map, self._model_type)
        return {**saved, **self.special_overrides}

    @property
    def has_token_types(self) -> bool:
        inputs = class_settings(self.settings, self._model_type)["model_input_names"]
        return "token_type_ids" in str(inputs)

    @property
    def pad_id(self) -> int | None:
        pad = self.special.get("pad_token")
        return next((token.id for token in self.added_tokens if token.content == pad), None)

    @cached_property
    def template(self) -> SavedTemplate | None:
        if self.template_override != "own":
            return self.template_override
        found = next(filter(None, map(template_files.read_templates, self._folders)), None)
        return SavedTemplate.of(*found) if found else None

    @property
    def stop_ids(self) -> list[int]:
        ids: list[Any] = []
        for name in (GENERATION_CONFIG, CONFIG):
            declared = _optional_json(self.model_folder / name).get("eos_token_id")
            ids += declared if isinstance(declared, list) else [declared]
        return [token for token in ids if type(token) is int]

    def copy_to(self, target: Path) -> None:
        """Save the tokenizer so that transformers gives the same ids and special tokens as ours."""
        for path in map(self._path, TOKENIZER_FILES):
            if path.is_file():
                shutil.copyfile(path, target / path.name)
            elif path.is_dir():
                shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)
        config, special = dict(self.settings), self.special
        is_inherited = self.file.parent != self.folder
        if self.added or (self.file.exists() and self.file != self.folder / DEFINITION):
            (target / DEFINITION).write_text(self.definition, encoding="utf-8")
            if listed := config.get("added_tokens_decoder"):
                added = {str(x.id): x.fields() for x in self.added}
                config["added_tokens_decoder"] = listed | added
        if self.template_override != "own" or is_inherited:
            config.pop("chat_template", None)
            template_files.write_templates(target, self.template.sources if self.template else {})
        if self.file.exists():
            config = class_settings(config, self._model_type) | special
        if self.special_overrides and (path := target / SPECIAL_MAP).exists():
            write_json(path, read_json(path) | special)
        if config != self.settings:
            write_json(target / TOKENIZER_CONFIG, config)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return _optional_json(self._path(TOKENIZER_CONFIG))

    @property
    def _model_type(self) -> str:
        return str(_optional_json(self.model_folder / CONFIG).get("model_type"))

    @property
    def _folders(self) -> list[Path]:
        """The folders to search. An adapter without a tokenizer.json falls back to its base."""
        is_complete = (self.folder / DEFINITION).exists()
        return [self.folder] if is_complete else [self.folder, self.model_folder]

    def _path(self, name: str) -> Path:
        return next((x / name for x in self._folders if (x / name).exists()), self.folder / name)

    def _saved_definition(self) -> str:
        """Return the text of tokenizer.json, or else of one that is built from BERT's vocab.txt."""
        if self.file.name == DEFINITION:
            return read_text(self.file)
        settings = self.settings
        try:
            built = BertWordPieceTokenizer(
                str(self.file),
                lowercase=settings.get("do_lower_case", True),
                strip_accents=settings.get("strip_accents"),
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            )
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"not a readable vocabulary: {error}", self.file) from None
        return str(built.to_str())

    def _extra_tokens(self, definition: str) -> list[dict[str, Any]]:
        """Return the added tokens listed only in other files, as transformers does, then ours."""
        with _reading_added_tokens(self.folder):
            legacy = _optional_json(self._path("added_tokens.json"))
            declared = {token: {"content": text} for text, token in legacy.items()}
            decoder = self.settings.get("added_tokens_decoder", {})
            declared |= {int(token): x for token, x in decoder.items()}
            known = {x["content"] for x in _listed_tokens(definition)}
            missing = {token: x for token, x in declared.items() if x["content"] not in known}
            defaults = AddedToken(0, "", False).fields()
            extra = [{**defaults, **missing[token], "id": token} for token in sorted(missing)]
        return [*extra, *({"id": x.id, **x.fields()} for x in self.added)]


def _listed_tokens(definition: str) -> Any:
    """Parse only `added_tokens` from a tokenizer.json, as parsing all would slow every start."""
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
