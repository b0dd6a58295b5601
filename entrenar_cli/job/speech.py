"""The tokenizer that a recipe asks for: its template, and its new tokens."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from engine.data.rows import Completion
from engine.data.template import prints_date
from engine.data.template_edits import with_defaults
from engine.data.tokenizer import Tokenizer
from engine.errors import InputError
from engine.formats.huggingface import ModelFiles
from engine.formats.text import read_text
from engine.formats.tokenizer import AddedToken, SavedTemplate, TokenizerFolder
from engine.models.checkpoint import Checkpoint
from entrenar_cli.recipe.origins import Origins
from entrenar_cli.recipe.schema import Data, TemplateFrom


def with_template(tokenizer: TokenizerFolder, data: Data, origins: Origins) -> TokenizerFolder:
    """Also pins what the template depends on: its revision, and the date."""
    if data.chat_template is not None:
        with origins.blaming("data.chat_template"):
            tokenizer = tokenizer.with_template(_template(data.chat_template))
    if data.chat_template_kwargs:
        with origins.blaming("data.chat_template_kwargs"):
            if tokenizer.template is None:
                raise InputError("there is no chat template")
            changed = with_defaults(tokenizer.template, data.chat_template_kwargs)
        tokenizer = tokenizer.with_template(changed)
    if prints_date(tokenizer.template):
        data.date = data.date or date.today().isoformat()
    elif data.date:
        raise origins.error("data.date", "data.date has no effect, as no template prints the date")
    return tokenizer


def _template(named: str | TemplateFrom | bool) -> SavedTemplate | None:
    if isinstance(named, str):
        if "{" not in (source := read_text(Path(named))):
            raise InputError("this is not a Jinja template", named)
        return SavedTemplate(source, Path(named))
    if isinstance(named, bool):
        return None
    files = ModelFiles.open(named.model, named.revision).whole_model()
    named.revision = files.revision or named.revision
    folder = next(x for x in (files.folder / "adapter", files.folder) if x.exists())
    if (template := TokenizerFolder(folder, folder).template) is None:
        raise InputError(f"{files.name} has no chat template")
    return template


def with_tokens(
    saved: TokenizerFolder, texts: list[str], start: Checkpoint
) -> tuple[TokenizerFolder, dict[int, list[int]]]:
    """Also gives each new id, with the ids that spelt its text before."""
    if not texts:
        return saved, {}
    tokenizer, added, spellings = Tokenizer(saved), list[AddedToken](), {}
    first, ending = max(tokenizer.texts()) + 1, _turn_ending(tokenizer)
    for text, count in Counter(texts).items():
        if count > 1 or text != text.strip():
            raise InputError(f"'{text}' is listed twice, or has a space at an end")
        if (known := tokenizer.id_of(text)) is not None:
            if start.adapter and known in tokenizer.added_ids:
                continue
            raise InputError(f"the tokenizer already has '{text}'")
        if start.adapter:
            raise InputError(f"lora.init_from was trained without '{text}'; merge it first")
        # A special token can end a turn, and is left out of an answer's text.
        is_marker = ending.startswith(text) or bool(re.fullmatch(r"<\|.+\|>", text))
        added.append(AddedToken(first + len(added), text, is_marker))
        pieces = [x for x in tokenizer.encode(text)[0] if x < start.config.vocabulary]
        spellings[added[-1].id] = pieces or [0]
    return replace(saved, added=tuple(added)), spellings


def _turn_ending(tokenizer: Tokenizer) -> str:
    if tokenizer.template:
        with suppress(InputError):
            sample = Completion("Hello", "Hi").as_conversation().messages
            return tokenizer.template.turn_ending(sample, None, 1).lstrip()
    return ""
