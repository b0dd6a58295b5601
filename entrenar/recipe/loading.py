"""From a recipe file and its overrides to a checked recipe, and back to a file."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from engine.data.chat.builtin_templates import BUILTIN_TEMPLATES
from engine.errors import InputError
from engine.formats.huggingface import locate
from entrenar.data.in_memory import ROWS_FOLDER, rows_digest
from entrenar.recipe import yaml_text
from entrenar.recipe.coherence import require_coherent
from entrenar.recipe.evaluation import BASELINE
from entrenar.recipe.foreign import ADVICE, tool_of
from entrenar.recipe.origins import Origins, Override
from entrenar.recipe.python_values import as_yaml_value
from entrenar.recipe.schema import (
    EXPORT_TYPES,
    FILE_KEYS,
    LISTS,
    MODEL_KEYS,
    ROLES,
    SHORT_FORMS,
    Recipe,
    known_keys,
)
from entrenar.recipe.sections import Section


class LoadedRecipe(NamedTuple):
    """A checked recipe, with the places where its keys were set."""

    recipe: Recipe  # its paths are absolute
    origins: Origins


RecipeSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
Overrides: TypeAlias = Mapping[str, Any] | Sequence[Override] | None

SHORTHANDS = {  # arguments that stand for a key
    "output": "output",
    "device": "device",
    "epochs": "training.epochs",
    "batch_size": "training.batch_size",
    "seed": "training.seed",
    "lr": "optimizer.lr",
}


def load_recipe(
    source: RecipeSource, overrides: Overrides = None, **shorthands: Any
) -> LoadedRecipe:
    """Read and check a recipe file or dict. `shorthands` are those of `SHORTHANDS`, or None."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"a recipe is a YAML file or a dict, not {type(source).__name__}")
    file = None if isinstance(source, Mapping) else Path(source)
    document, lines = yaml_text.read(file) if file else (as_yaml_value(source), {})
    if not isinstance(document, dict):
        raise InputError("a recipe is a YAML mapping, with at least model and data.train", file)
    if file and (tool := tool_of(document)):
        advice = f"convert it with `entrenar init --from {shlex.quote(str(file))}`"
        raise InputError(f"this is a configuration of {tool}, and not a recipe; {advice}", file)
    origins = Origins(file, lines, overrides := _all_overrides(overrides, shorthands))
    _expand_short_forms(document)
    for key, value, _ in overrides:
        if key in SHORT_FORMS and isinstance(value, str):
            value = {SHORT_FORMS[key]: value}
        if (found := _section_of(document, key)) is None:
            raise origins.error(key, "a list is set as a whole, as in export=[merged]")
        section, name = found
        if key.startswith("checkpoint_policy."):  # its keys are alternatives
            section.clear()
        section[name] = deepcopy(value)
    _expand_short_forms(document)
    try:
        recipe = Recipe.model_validate(document)
    except ValidationError as invalid:
        # A misspelt key is the likely cause of a missing one, so it is reported first.
        first = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = ".".join(str(x) for x in first["loc"] if not re.fullmatch(r"<\w+>|\[key]", str(x)))
        raise origins.error(key, _describe(_as_written(key, origins), first)) from None
    model_keys = {*MODEL_KEYS, *(key for key, _, _ in recipe.task.model_references())}
    for key, holder, name in _paths(recipe):
        path = getattr(holder, name)
        base = Path.cwd() if origins.override_of(key) else origins.folder
        if "\0" in path or "\n" in path:
            raise origins.error(key, f"{_as_written(key, origins)} should be a path")
        whole = base / os.path.expanduser(path)
        if key == "data.chat_template" and path in BUILTIN_TEMPLATES and not whole.is_file():
            continue
        # A data file that is a link keeps its own name, which says what kind of file it is.
        absolute = str(whole.parent.resolve() / whole.name if name == "path" else whole.resolve())
        is_model = key in model_keys or name == "better_than"
        setattr(holder, name, locate(path, base) if is_model else absolute)
    require_coherent(recipe, origins)
    return LoadedRecipe(recipe, origins)


def as_overrides(given: Overrides) -> list[Override]:
    if isinstance(given, Mapping):
        given = [Override(k, as_yaml_value(x, k), f"overrides[{k!r}]") for k, x in given.items()]
    overrides = list(given or ())
    if not all(isinstance(x, Override) and isinstance(x.key, str) for x in overrides):
        raise InputError("‹overrides› must be a dict, such as {'lora.rank': 8}")
    return overrides


def _all_overrides(given: Overrides, shorthands: Mapping[str, Any]) -> list[Override]:
    overrides = as_overrides(given)
    if shorthands.get("epochs") is not None:
        if any(x.key == "training.max_steps" and x.value for x in overrides):
            raise InputError("give either ‹epochs› or an override of training.max_steps")
        overrides.append(Override("training.max_steps", None, "‹epochs›"))
    values = {name: as_yaml_value(x) for name, x in shorthands.items() if x is not None}
    return overrides + [Override(SHORTHANDS[name], x, f"‹{name}›") for name, x in values.items()]


def cached_rows(recipe: Recipe) -> dict[Path, Path]:
    """Return the file of each source that was given in memory, with its place in a run."""
    paths = (Path(source.path) for source in recipe.data.all_sources().values() if source.path)
    return {x: Path(ROWS_FOLDER, x.parent.name, x.name) for x in paths if rows_digest(x)}


def as_document(recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Return the content of the recipe.yaml of a run in `folder`."""
    kept = cached_rows(recipe)
    recipe = recipe.model_copy(deep=True)
    for _, section, name in _paths(recipe):
        if (path := Path(getattr(section, name))).is_absolute():
            setattr(section, name, str(kept.get(path) or os.path.relpath(path, folder)))
    unused = {name: getattr(recipe, name).unused_keys for name in ("optimizer", "precision")}
    return recipe.model_dump(exclude=unused)


def from_document(document: dict[str, Any]) -> Recipe:
    """Parse what `as_document` gave, perhaps in an earlier release, and leave its paths alone."""
    _expand_short_forms(document := dict(document))
    return Recipe.model_validate(document)


def flattened(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested sections as one mapping, with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in section.items():
        key = prefix + name
        flat |= flattened(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def _paths(recipe: Recipe) -> Iterator[tuple[str, Section, str]]:
    """Yield each key that is set to a path or a Hub id, with its section and its name there."""
    sources = recipe.data.all_sources()
    yield from ((f"{key}.path", source, "path") for key, source in sources.items() if source.path)
    yield from recipe.task.code_references()
    yield from recipe.task.model_references()
    metrics, gates = enumerate(recipe.eval.metrics), recipe.gates.items()
    yield from ((f"eval.metrics.{i}", x, "reference") for i, x in metrics if x.file)
    named = ((key, x) for key, x in gates if x.better_than not in (None, BASELINE))
    yield from ((f"gates.{key}.better_than", x, "better_than") for key, x in named)
    for key in (*FILE_KEYS, *MODEL_KEYS):
        *parents, name = key.replace(".from", ".model").split(".")
        section = reduce(getattr, parents, recipe)
        if isinstance(getattr(section, name, None), str):
            yield key, section, name


def _as_written(key: str, origins: Origins) -> str:
    """Return a key as the user wrote it: only its section, if that was in its short form."""
    parent, _, name = (key := key.removesuffix(".reference")).partition(".")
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
    """Return a dotted key's section and its name there, or None if a list is in the way."""
    parts = key.split(".")
    if parts[0] == "gates" and parts[2:] and parts[1] in EXPORT_TYPES:  # such as q8_0.eval_loss
        parts[1:3] = [".".join(parts[1:3])]
    *parents, name = parts
    for parent in parents:
        value = document.get(parent)
        if isinstance(value, list) or parent in LISTS:
            return None
        if not isinstance(value, dict):
            is_path = parent in (*ROLES, "teacher") and isinstance(value, str) and name != "hub"
            document[parent] = {"path": value} if is_path else {}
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
        case "no_effect":
            return f"{key} has no effect {error['msg']}"
        case "missing":
            return f"the key '{key}' is required"
        case "model_type":
            problem = "should be a section of keys"
        case _:
            problem = re.sub("^(Value error, )?(Input )?(String )?", "", error["msg"])
    return f"{key} {problem}, not {json.dumps(error['input'], default=str)[:60]}"


def _nearest_key(key: str) -> str:
    """Suggest a similar key in the same section or in any, or else list the section's keys."""
    general = re.sub(r"(\.\d+|(?<=^gates)[.\w]+)(?=\.)", "", key)  # without places and metrics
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
