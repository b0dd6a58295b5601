"""The sources of rows: a file, a glob, or a data set on the Hub."""

import glob
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from engine.data.formats.row_formats import DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.readers.file_types import require_readable
from engine.data.slices import RowSlice
from engine.errors import InputError
from engine.formats.files import sha256
from engine.formats.hub_data import HubData


class DataFile(NamedTuple):
    """One file of a source. `fetch` returns its local path, downloading it if need be."""

    name: str
    sha256: str  # of its content; on the Hub, of what identifies that
    fetch: Callable[[], Path]


class Sample(NamedTuple):
    """The size and seed of a random sample of a source's rows."""

    rows: int
    seed: int


@dataclass(frozen=True)
class Source:
    """The files of one data source, with the options for reading them."""

    name: str
    files: list[DataFile]
    columns: Mapping[str, str | None] = field(default_factory=dict)
    format: str | None = None
    system: str | None = None
    limit: int | None = None  # read only this many rows, from the start
    repeat: int = 1
    kind: DatasetKind = DatasetKind.EXAMPLES
    encoding: str = "utf-8"
    sample: Sample | None = None
    header: tuple[str, ...] = ()  # the columns' names, for a table that has none
    numbers: tuple[int, ...] | None = None  # read only these rows, counted from 1, in order
    slice: RowSlice | None = None  # which `limit` and `sample` then choose from
    prompt_template: tuple[str, ...] = ()

    def row_parser(self) -> RowParser:
        return RowParser(self.columns, self.format, self.system, self.kind, self.prompt_template)


def matching_paths(pattern: str) -> list[Path]:
    """Return the files that match a glob. An existing path wins, as names can have brackets."""
    if Path(pattern).exists() or not set(pattern) & set("*?["):
        return [Path(pattern)]
    existing = next(folder for folder in Path(pattern).parents if folder.exists())
    matches = glob.glob(str(Path(pattern).relative_to(existing)), root_dir=existing, recursive=True)
    return sorted(path for name in matches if (path := existing / name).is_file())


def local_files(pattern: str) -> list[DataFile]:
    if not (paths := matching_paths(pattern)):
        raise InputError("no file matches this pattern", pattern)
    return [DataFile(str(path), _sha256(path), partial(Path, path)) for path in paths]


def hub_files(
    data: HubData, subset: str | None, split: str, data_files: Sequence[str] = ()
) -> list[DataFile]:
    """List a Hub split's files. Each is downloaded only when read, so `limit` can skip some."""
    files = []
    for file in data.select(subset, split, data_files):
        digest = hashlib.sha256(f"{data.name}@{data.revision}/{file}".encode()).hexdigest()
        files.append(DataFile(f"{data.name}/{file}", digest, partial(data.repo.fetch, file)))
    return files


def _sha256(path: Path) -> str:
    require_readable(path)
    if path.is_dir():
        raise InputError(f"this is a folder; name its files, as in {path.name}/*.jsonl", path)
    if path.exists() and not path.is_file():
        raise InputError("data is read more than once, so it must be an ordinary file", path)
    try:
        return sha256(path)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", path) from None
