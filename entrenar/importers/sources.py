"""The arguments of `datasets.load_dataset`, which the tools share, as a recipe's sources."""

import re
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from engine.data.formats.dialects import FIELD_NAMES, KEY_NAMES
from engine.data.formats.row_formats import FIELDS, OF_TEXT
from engine.data.formats.unused_fields import MEDIA
from engine.data.readers.file_types import PLAIN_TEXT, suffix_of
from engine.data.readers.files import read_records
from engine.data.sources import hub_files, matching_paths
from engine.data.values import Fields, field_name
from engine.errors import InputError
from engine.formats.hub_data import HubData, extensions, inferred_splits
from entrenar.importers.config import is_present
from entrenar.importers.conversion import Conversion, Section

Source: TypeAlias = dict[str, Any]  # a source's keys, as the recipe has them
BUILDERS = ("json", "csv", "parquet", "text")  # names that stand for the files in `data_files`
SHARED_KEYS = ("columns", "prompt_template")  # which `data` can hold for all of its sources
DRAWN_OTHERWISE = "other rows are drawn, and none twice, so a smaller file gives fewer"
ROWS_READ = 10_000
CONVERSATIONAL = ("prompt", "completion", "chosen", "messages", "conversations")
# Media stay refused, and ignoring one of a message's keys would hide it in the messages too.
MEANINGFUL = {*FIELDS, *OF_TEXT, *FIELD_NAMES} - MEDIA - {"text", "role", "content", *KEY_NAMES}


class Arguments(NamedTuple):
    """The names under which a section has the arguments of `load_dataset`."""

    path: str = "path"
    subset: str = "name"
    revision: str = "revision"
    data_files: str = "data_files"


def sources_of(section: Section, names: Arguments, splits: str) -> list[Source]:
    """Return the sources of a split, which may be a sum of slices: `train[:10%]+test`."""
    if not section.text(names.path):
        raise section.conversion.config.error(section.key(names.path), "is required")
    return [x for split in splits.split("+") for x in _sources(section, names, split.strip())]


def _sources(section: Section, names: Arguments, split: str) -> list[Source]:
    config, path = section.conversion.config, section.text(names.path)
    (name, bracket, bounds), local = split.partition("["), config.find(path)
    named, sliced = _data_files(section, names.data_files, name), bracket and f"train[{bounds}"
    if "://" in path:
        section.refuse(names.path, "data is not read from a URL; download it, and name the file")
        return []
    if named and (path in BUILDERS or local.is_dir()):
        files = [local / x if is_present(local / x) else config.find(x) for x in named]
    elif local.is_dir():
        files = _files_of_split(section, names.path, local, name)
    elif local.exists() or extensions(path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path):
        files = [local]
    else:
        source = {"hub": path, "subset": section.text(names.subset), "split": split}
        chosen = {"subset": "", "split": sliced, "data_files": named} if named else {}
        return [source | chosen | {"revision": section.text(names.revision)}]
    if sliced and files[1:]:
        section.refuse(names.path, "a slice cannot span several files; name them with one glob")
    return [{"path": section.conversion.draft.relative(file), "split": sliced} for file in files]


def _data_files(section: Section, name: str, split: str) -> list[str]:
    """Return the files that `data_files` names for a split."""
    config = section.conversion.config
    if not isinstance(config.raw(section.key(name)), dict):
        return section.names(name)
    for other in section.keys_of(name):
        config.raw(section.key(f"{name}.{other}"))  # a split that may not be used
    return section.names(f"{name}.{split}") or [config.required(section.key(f"{name}.{split}"))]


def _files_of_split(section: Section, name: str, folder: Path, split: str) -> list[Path]:
    listed = [str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file()]
    if not (files := inferred_splits(listed).get(split)):
        problem = f"names a folder that has no file of the split '{split}'"
        raise section.conversion.config.error(section.key(name), problem)
    if "arrow" in extensions(files[0]):
        section.refuse(name, "Arrow files are not read; write the data set with to_parquet")
    return [folder / file for file in files]


def put_data(conversion: Conversion, **roles: tuple[str, Sequence[Source]]) -> None:
    """Set each role's sources, given with their key. What all sources share is written once."""
    every = [source for _, sources in roles.values() for source in sources]
    shared = [x for x in SHARED_KEYS if every and all(y.get(x) == every[0].get(x) for y in every)]
    for name in (x for x in shared if every[0].get(x)):
        why = f"as {conversion.tool.name} reads the rows"
        conversion.put(f"data.{name}", every[0][name], why=why)
    for role, (key, sources) in roles.items():
        kept = [{k: x for k, x in source.items() if x and k not in shared} for source in sources]
        if short := [x["path"] if list(x) == ["path"] else x for x in kept]:
            conversion.put(f"data.{role}", short if short[1:] else short[0], why=key)


def put_validation_share(conversion: Conversion, key: str) -> None:
    """Hold out a fraction of the training rows, or a number of them."""
    if (size := conversion.config.number(key)) and not conversion.value("data.val"):
        conversion.put("data.val", int(size) if size > 1 else size, key, why="other rows are drawn")


def read_fields(conversion: Conversion, source: Source) -> Fields:
    """Return the fields of a source's first rows, each with its first value that is not null.

    A file on the Hub is downloaded for that.
    """
    if "hub" in source:
        data = HubData.open(source["hub"], source.get("revision") or "main")
        split, named = source["split"].partition("[")[0], source.get("data_files", ())
        file = hub_files(data, source.get("subset") or None, split, named)[0].fetch()
    else:
        pattern = (conversion.draft.output.resolve().parent / source["path"]).resolve()
        file = next(iter(matching_paths(str(pattern))), pattern)
    if suffix_of(file) in PLAIN_TEXT:
        return {"text": ""}
    found: Fields = {}
    for _, fields in islice(read_records(file, "utf-8", FIELDS), ROWS_READ):
        if isinstance(fields, InputError):
            raise fields
        found = {name: x for name, x in fields.items() if x is not None} | found
    return found


def fields_of(conversion: Conversion, source: Source) -> Fields:
    """Return what `read_fields` does, or nothing if `validate` will have to say what is wrong."""
    try:
        return read_fields(conversion, source)
    except InputError:
        return {}


def has_conversations(fields: Fields) -> bool:
    """Return whether rows are conversational, and so get a chat template in TRL."""
    return any(isinstance(fields.get(name), list) for name in CONVERSATIONAL)


def hide_others(source: Source, fields: Fields, kept: Collection[str]) -> None:
    """Ignore the fields that the tool does not read, where they would be read or refused here."""
    hidden = MEANINGFUL - {*map(field_name, kept)}
    others = dict.fromkeys(name for name in fields if field_name(name) in hidden)
    source["columns"] = others | source.get("columns", {})
