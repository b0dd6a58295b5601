"""The tokenizer that a recipe asks for: its chat template, its special tokens and its new ones."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from engine.data.chat import setup
from engine.data.chat.builtin_templates import BUILTIN_TEMPLATES
from engine.data.chat.template import ChatTemplate, prints_date
from engine.data.chat.template_edits import with_defaults, with_system
from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.tokenization.tokenizer import Tokenizer, with_pad_token
from engine.errors import InputError
from engine.formats.huggingface import ModelFiles
from engine.formats.special_tokens import token_texts
from engine.formats.text import read_text
from engine.formats.tokenizer import AddedToken, SavedTemplate, TokenizerFolder
from engine.models.pretrained import PretrainedModel
from entrenar.recipe.origins import Origins
from entrenar.recipe.schema import Data, Recipe, TemplateFrom

MARKER = re.compile(r"<\|\w+\|>")
PLAIN_FORMATS = {"text", "input_ids"}  # which no template renders


class TokenizerSetup(NamedTuple):
    """A recipe's tokenizer, with its chat template and its new tokens applied."""

    tokenizer: TokenizerFolder
    new_tokens: dict[int, list[int]]  # each with the ids of its former pieces
    without_chat_setup: TokenizerFolder  # for data that has no conversations

    @staticmethod
    def of(recipe: Recipe, start: PretrainedModel, origins: Origins) -> "TokenizerSetup":
        model, data, saved = recipe.model, recipe.data, start.tokenizer
        saved, texts = _with_template(saved, data, origins), model.add_tokens
        if model.chat_setup == "none":
            saved = saved.with_special(**token_texts(saved.settings))
        elif isinstance(data.chat_template, str) and data.chat_template in BUILTIN_TEMPLATES:
            texts = [*texts, *_missing_markers(saved, texts)] if not start.adapter else texts
        with origins.blaming("model.add_tokens"):
            saved, new_tokens = _with_tokens(saved, texts, start)
        if not recipe.task.has_lm_head:
            saved = saved if start.config.encoder else with_pad_token(saved)
            return TokenizerSetup(saved, new_tokens, saved)
        if model.chat_setup == "auto" and data.chat_template:
            saved = setup.with_turn_as_eos(saved)
        without_chat_setup = saved
        if model.chat_setup == "auto" and recipe.task.dataset_kind is not DatasetKind.PROMPTS:
            saved = setup.with_stop_token(setup.with_trained_prompt(saved))
        return TokenizerSetup(saved, new_tokens, without_chat_setup)

    def to_save(self, recipe: Recipe, datasets: Sequence[Dataset]) -> TokenizerFolder:
        """Return the tokenizer to save with a model that is trained on the first data set."""
        formats = {name for dataset in datasets for name in dataset.total("formats")}
        if formats <= PLAIN_FORMATS or not recipe.task.uses_chat_template:
            return self.without_chat_setup
        saved = _with_rows_variables(self.tokenizer, datasets[0].template_variables)
        if "system prompt" in datasets[0].total("used"):
            saved = _with_system(saved, recipe.data)
        # A base model's own template can end a turn with a token that it does not stop at.
        if recipe.model.chat_setup == "auto" and recipe.task.has_lm_head and "text" not in formats:
            stops = [x.content for x in saved.added_tokens if x.id in saved.stop_ids]
            if setup.end_of_turn(saved) not in stops:
                return setup.with_turn_as_eos(saved)
        return saved


def _with_template(tokenizer: TokenizerFolder, data: Data, origins: Origins) -> TokenizerFolder:
    """Apply the recipe's chat template, and pin its revision and its date in the recipe."""
    if data.chat_template is not None:
        with origins.blaming("data.chat_template"):
            tokenizer = tokenizer.with_template(named_template(data.chat_template))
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


def named_template(named: str | TemplateFrom | bool) -> SavedTemplate | None:
    """Return the template that a value of data.chat_template stands for."""
    if isinstance(named, str):
        if named in BUILTIN_TEMPLATES:  # a file's path is absolute by now
            return BUILTIN_TEMPLATES[named]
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


def _with_rows_variables(saved: TokenizerFolder, variables: Mapping[str, Any]) -> TokenizerFolder:
    """Make the variables that every row sets the defaults of the chat template."""
    if not saved.template or not variables:
        return saved
    known = ChatTemplate(saved.template.source, {}, saved.template.file).variables
    defaults = {name: value for name, value in variables.items() if name in known}
    return saved.with_template(with_defaults(saved.template, defaults))


def _with_system(saved: TokenizerFolder, data: Data) -> TokenizerFolder:
    """Make the system prompt that all sources share, if any, the chat template's default."""
    sources = data.sources("train") | data.sources("val")
    prompts = {source.system or data.system for source in sources.values()}
    if saved.template and len(prompts) == 1 and (prompt := prompts.pop()):
        return saved.with_template(with_system(saved.template, prompt))
    return saved


def _missing_markers(saved: TokenizerFolder, listed: Collection[str]) -> list[str]:
    """Return the template's turn markers that the tokenizer would split into pieces."""
    assert saved.template
    known = {*listed, *(token.content for token in saved.added_tokens)}
    return [x for x in dict.fromkeys(MARKER.findall(saved.template.source)) if x not in known]


def _with_tokens(
    saved: TokenizerFolder, texts: list[str], start: PretrainedModel
) -> tuple[TokenizerFolder, dict[int, list[int]]]:
    """Add tokens. Also return each new id, with the ids of its former pieces."""
    if not texts:
        return saved, {}
    tokenizer, added, former_pieces = Tokenizer(saved), list[AddedToken](), {}
    first = max(tokenizer.texts()) + 1
    ending = (setup.answer_endings(saved) or [""])[-1].lstrip()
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
        pieces = [x for x in tokenizer.encode(text)[0] if x < start.config.vocab_size]
        former_pieces[added[-1].id] = pieces or [0]
    return replace(saved, added=tuple(added)), former_pieces
