"""From a recipe file and the command line's overrides to a checked recipe, and back to a file."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from engine.data.builtin_templates import BUILTIN_TEMPLATES
from engine.errors import InputError
from engine.formats.huggingface import locate
from entrenar_cli.recipe import yaml_text
from entrenar_cli.recipe.coherence import require_coherent
from entrenar_cli.recipe.foreign import ADVICE
from entrenar_cli.recipe.origins import Origins, Override
from entrenar_cli.recipe.schema import (
    FILE_KEYS,
    LISTS,
    MODEL_KEYS,
    SHORT_FORMS,
    Recipe,
    known_keys,
)
from entrenar_cli.recipe.sections import Section
from entrenar_cli.recipe.task import BUILT_IN


class LoadedRecipe(NamedTuple):
    recipe: Recipe  # its paths are absolute
    origins: Origins


def load_recipe(file: Path, overrides: Sequence[Override] = ()) -> LoadedRecipe:
    document, lines = yaml_text.read(file)
    if not isinstance(document, dict):
        raise InputError("a recipe is a YAML mapping, with at least model and data.train", file)
    origins = Origins(file, lines, overrides)
    _expand_short_forms(document)
    for key, value, _ in overrides:
        if key in SHORT_FORMS and isinstance(value, str):
            value = {SHORT_FORMS[key]: value}
        if (found := _section_of(document, key)) is None:
            raise origins.error(key, "a list is set as a whole, as in --set 'export=[merged]'")
        section, name = found
        if key.startswith("checkpoint_policy."):  # its keys are alternatives
            section.clear()
        section[name] = value
    _expand_short_forms(document)
    try:
        recipe = Recipe.model_validate(document)
    except ValidationError as invalid:
        # A misspelt key is the likely cause of a missing one, so it is reported first.
        first = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = ".".join(str(x) for x in first["loc"] if not re.fullmatch(r"<\w+>|\[key]", str(x)))
        raise origins.error(key, _describe(_as_written(key, origins), first)) from None
    for key, holder, name in _paths(recipe):
        path, base = getattr(holder, name), Path.cwd() if origins.flag(key) else file.parent
        if "\0" in path or "\n" in path:
            raise origins.error(key, f"{_as_written(key, origins)} should be a path")
        whole = base / os.path.expanduser(path)
        if key == "data.chat_template" and path in BUILTIN_TEMPLATES and not whole.is_file():
            continue
        # A data file that is a link keeps its own name, which says what kind of file it is.
        absolute = str(whole.parent.resolve() / whole.name if name == "path" else whole.resolve())
        setattr(holder, name, locate(path, base) if key in MODEL_KEYS else absolute)
    require_coherent(recipe, origins)
    return LoadedRecipe(recipe, origins)


def as_document(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """For a recipe that is to lie in `folder`."""
    recipe = recipe.model_copy(deep=True)
    for _, section, name in _paths(recipe):
        if Path(path := getattr(section, name)).is_absolute():
            setattr(section, name, os.path.relpath(path, folder))
    unused = {
        name: getattr(recipe, name).unused_keys for name in ("task", "optimizer", "precision")
    }
    return recipe.model_dump(exclude=unused)


def from_document(document: dict[str, Any]) -> Recipe:
    """What `as_document` gave, perhaps in an earlier release. Its paths stay as they are."""
    _expand_short_forms(document := dict(document))
    return Recipe.model_validate(document)


def flattened(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Its values by their keys, with dots."""
    flat: dict[str, Any] = {}
    for name, value in section.items():
        flat |= (
            flattened(value, f"{prefix}{name}.")
            if isinstance(value, dict)
            else {prefix + name: value}
        )
    return flat


def _paths(recipe: Recipe) -> Iterator[tuple[str, Section, str]]:
    """Each key that is set to a path or a Hub id, with its section and its name there."""
    sources = recipe.data.all_sources()
    yield from ((f"{key}.path", source, "path") for key, source in sources.items() if source.path)
    rewards = enumerate(recipe.task.rewards)
    yield from ((f"task.rewards.{i}", x, "name") for i, x in rewards if x.name not in BUILT_IN)
    for key in (*FILE_KEYS, *MODEL_KEYS):
        *parents, name = key.replace(".from", ".model").split(".")
        section = reduce(getattr, parents, recipe)
        if isinstance(getattr(section, name, None), str):
            yield key, section, name


def _as_written(key: str, origins: Origins) -> str:
    """The section's name, where the key was given in its short form."""
    parent, _, name = key.partition(".")
    spelt_out = key in origins.lines or any(x.key == key for x in origins.overrides)
    return parent if SHORT_FORMS.get(parent) == name and not spelt_out else key


def _expand_short_forms(document: dict[str, Any]) -> None:
    sections = {key.partition(".")[0] for key in known_keys() if "." in key} | {*LISTS}
    for name, value in document.items():
        if name in SHORT_FORMS and isinstance(value, str):
            document[name] = {SHORT_FORMS[name]: value}
        elif name == "lora" and value is True:
            document[name] = {}
        elif name in sections and value is None:  # a heading whose keys are all commented out
            document[name] = [] if name in LISTS else {}


def _section_of(document: dict[str, Any], key: str) -> tuple[dict[str, Any], str] | None:
    """None if a list is in the way."""
    *parents, name = key.split(".")
    for parent in parents:
        value = document.get(parent)
        if isinstance(value, list) or parent in LISTS:
            return None
        if not isinstance(value, dict):
            is_source = parent in ("train", "val") and isinstance(value, str) and name != "hub"
            document[parent] = {"path": value} if is_source else {}
        document = document[parent]
    return document, name


def _describe(key: str, error: ErrorDetails) -> str:
    match error["type"]:
        case "extra_forbidden" if len(error["loc"]) == 1 and key in known_keys():
            return "write '{0}.{1}' as '{1}' indented under '{0}'".format(*key.split(".", 1))
        case "extra_forbidden":
            return f"unknown key '{key}'; {_nearest_key(key)}"
        case "model_type" if key == "optimizer":
            problem = "should be a section of keys, such as {name: adamw}"
        case "model_type" if key.startswith("gates."):
            problem = "should be such as {max: 0.25} or {min: 0.3}"
        case "missing":
            return f"the key '{key}' is required"
        case "model_type":
            problem = "should be a section of keys"
        case _:
            problem = (
                error["msg"]
                .removeprefix("Value error, ")
                .removeprefix("Input ")
                .removeprefix("String ")
            )
    return f"{key} {problem}, not {json.dumps(error['input'], default=str)[:60]}"


def _nearest_key(key: str) -> str:
    """A near one in the same section, or in any; failing both, the section's keys."""
    general = re.sub(r"(\.\d+|(?<=^gates)\.\w+)(?=\.)", "", key)  # without places and metrics
    parent, _, name = general.rpartition(".")
    if name in ADVICE:
        return ADVICE[name]
    keys = sorted(known_keys(), key=lambda known: -known.count("."))  # so that the shallowest wins
    everywhere = {known.rpartition(".")[2]: known for known in keys}
    siblings = {x.rpartition(".")[2]: x for x in keys if x.rpartition(".")[0] == parent}
    for candidates, cutoff in ((everywhere, 0.9), (siblings, 0.6), (everywhere, 0.75)):
        if nearest := difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=cutoff):
            return f"did you mean '{candidates[nearest[0]]}'?"
    return f"expected one of: {', '.join(siblings)}"
