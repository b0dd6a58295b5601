"""File helpers: JSON with errors that name the place, checks on outputs, and atomic writes."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from engine.errors import InputError, NewerFormatError
from engine.formats.staging import LEAVING, LEFT, is_staged, remove, staging_folder, staging_name
from engine.formats.text import read_text
from engine.host.filesystem import is_within, sync
from engine.host.interrupts import uninterrupted

DESKTOP_FILES = (".DS_Store", ".directory", "Thumbs.db", "desktop.ini")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error.msg}", path, error.lineno) from None
    except (RecursionError, ValueError):
        raise InputError("it is nested too deeply, or holds too long a number", path) from None
    if not isinstance(content, dict):
        raise InputError("expected a JSON object", path)
    return content


def require_format(content: Mapping[str, Any], version: int, path: Path) -> None:
    if isinstance(found := content.get("format_version"), int) and found > version:
        problem = f"a newer entrenar wrote this in format {found}, and this one reads {version}"
        raise NewerFormatError(f"{problem}; upgrade entrenar", path)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contents(folder: Path) -> list[Path]:
    """List a folder in order, without staging folders and the files that file managers leave."""
    found = (x for x in folder.glob("*") if not is_staged(x))
    return sorted(x for x in found if x.name not in DESKTOP_FILES and not x.name.startswith("._"))


def discard(path: Path) -> None:
    """Remove a file or folder, leaving nothing partial under its name if the process is killed."""
    if os.path.lexists(path):
        remove(staged := path.with_name(staging_name(path.name)))
        remove(path.rename(staged))


def refuse_overlap(output: Path, inputs: Iterable[Path]) -> None:
    """Raise InputError if writing `output` would destroy one of its inputs."""
    for source in inputs:
        if is_within(source, output):
            message = f"writing here would destroy the input {source}; choose another output"
            raise InputError(message, output)


def require_writable(path: Path) -> None:
    """Raise InputError now, rather than after the work, if nothing can be written at `path`."""
    folder = next(parent for parent in (path, *path.resolve().parents) if parent.exists())
    if folder != path and not folder.is_dir():
        raise InputError(f"cannot be written: {folder} is a file", path)
    try:
        tempfile.TemporaryFile(dir=folder if folder.is_dir() else folder.parent).close()
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", path) from None


def require_writable_folder(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError("the output must be a folder, and this is a file", path)
    require_writable(path)


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """Report an OSError against `path` if it names no file, or involves a staging path."""
    try:
        yield
    except OSError as error:
        if error.filename is None or ".partial" in f"{error.filename} {error.filename2}":
            error.filename, error.filename2 = str(path), None
        raise


@contextmanager
def atomic_write(path: Path, keeps: Callable[[Path], bool] = lambda file: False) -> Iterator[Path]:
    """Yield a staging path for a file or folder, which replaces `path` if the block succeeds.

    An existing folder is refilled instead, as it may be a mount point or a working directory.
    An existing file for which `keeps` returns True stays as it is.
    """
    path = path.resolve()
    parent = path if path.is_dir() else path.parent
    staging = parent / staging_name(path.name)
    with naming_failures(path):
        parent.mkdir(parents=True, exist_ok=True)
        with staging_folder(staging):
            yield (staged := staging / path.name)
            for part in (*staged.rglob("*"), staged):
                sync(part)
            if parent == path:
                _swap_files(path, staged, keeps)
            elif not (path.exists() and keeps(path)):
                staged.replace(path)
            sync(parent)


class _CancelledError(Exception):
    """The exception that makes `atomic_write` discard what it has staged."""


class StagedOutputs(ExitStack):
    """A group of staged outputs, which are all moved into place when the block succeeds."""

    def __init__(self, keeps: Callable[[Path], bool] = lambda file: False):
        super().__init__()
        self._keeps = keeps  # see `atomic_write`
        self.staged: dict[Path, Path] = {}  # where each output is meanwhile

    def stage(self, path: Path) -> Path:
        self.staged[path] = self.enter_context(atomic_write(path, self._keeps))
        return self.staged[path]

    def remove(self, path: Path) -> None:
        """Schedule a file's removal for when the outputs are moved into place."""
        self.push(lambda error, *_: None if error else path.unlink(missing_ok=True))

    def cancel(self) -> None:
        """Discard the staged outputs, and keep the files that they were to replace."""
        with suppress(_CancelledError), self.pop_all():
            raise _CancelledError


@uninterrupted()
def _swap_files(folder: Path, staged: Path, keep: Callable[[Path], bool]) -> None:
    """Swap a folder's files for the staged ones, and roll back on an error.

    JSON files go out first and come in last, so that a half-filled folder never looks complete.
    """
    kept, leaving = {x.name for x in contents(folder) if keep(x)}, staged.with_name(LEAVING)

    def to_move(parent: Path) -> list[Path]:
        files = (x for x in contents(parent) if x.name not in kept)
        return sorted(files, key=lambda x: x.suffix == ".json")

    moves = [(x, leaving / x.name) for x in reversed(to_move(folder))]
    moves += [(leaving, staged.with_name(LEFT)), *((x, folder / x.name) for x in to_move(staged))]
    leaving.mkdir()
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(source.rename(target).rename, source)
        undo.pop_all()
