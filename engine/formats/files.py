"""Reading with errors that name the place, and writing whole or not at all."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from engine.errors import InputError, NewerFormatError
from engine.formats.drafts import LEAVING, LEFT, draft_folder, draft_name, is_draft, remove
from engine.formats.text import read_text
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
    with written_aside(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def contents(folder: Path) -> list[Path]:
    """A folder's entries in order, without drafts and the files that file managers leave."""
    found = (x for x in folder.glob("*") if not is_draft(x))
    return sorted(x for x in found if x.name not in DESKTOP_FILES and not x.name.startswith("._"))


def discard(path: Path) -> None:
    """Remove it, leaving no part under its name if this process is killed meanwhile."""
    if os.path.lexists(path):
        remove(draft := path.with_name(draft_name(path.name)))
        remove(path.rename(draft))


def refuse_overlap(output: Path, inputs: Iterable[Path]) -> None:
    """Stop if writing `output` would destroy something that it is made from."""
    for source in inputs:
        if source.resolve().is_relative_to(output.resolve()):
            raise InputError(
                f"writing here would destroy the input {source}; choose another output", output
            )


def require_writable(path: Path) -> None:
    """Stop now, rather than after the work, if nothing can be written at `path`."""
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
    """Blame `path` for a failed write, which names no file, a draft, or the source of a copy."""
    try:
        yield
    except OSError as error:
        if error.filename is None or ".partial" in f"{error.filename} {error.filename2}":
            error.filename, error.filename2 = str(path), None
        raise


@contextmanager
def written_aside(path: Path, keeps: Callable[[Path], bool] = lambda file: False) -> Iterator[Path]:
    """Yield a path to write a file or folder at, which replaces `path` if the block succeeds.

    A folder that exists is filled instead, as it may be a mount point or someone's working folder.
    An existing file that `keeps` is true of stays as it is.
    """
    path = path.resolve()
    parent = path if path.is_dir() else path.parent
    aside = parent / draft_name(path.name)
    with naming_failures(path):
        parent.mkdir(parents=True, exist_ok=True)
        with draft_folder(aside):
            yield (draft := aside / path.name)
            for part in (*draft.rglob("*"), draft):
                _sync(part)
            if parent == path:
                _exchange(path, draft, keeps)
            elif not (path.exists() and keeps(path)):
                draft.replace(path)
            _sync(parent)


class _CancelledError(Exception):
    """Raised within `written_aside` to abandon its draft."""


class Replacements(ExitStack):
    """Outputs that are all written aside, and take their names together when the block ends."""

    def __init__(self, keeps: Callable[[Path], bool] = lambda file: False):
        super().__init__()
        self._keeps = keeps  # see `written_aside`

    def draft_for(self, path: Path) -> Path:
        return self.enter_context(written_aside(path, self._keeps))

    def remove(self, path: Path) -> None:
        """Have a file removed when the drafts take their names."""
        self.push(lambda error, *_: None if error else path.unlink(missing_ok=True))

    def cancel(self) -> None:
        """Remove the drafts, and leave what they were to replace."""
        with suppress(_CancelledError), self.pop_all():
            raise _CancelledError


def _sync(path: Path) -> None:
    """Or a machine that loses power could keep the new name without its content."""
    with suppress(*[OSError] * path.is_dir()):  # not every file system syncs folders
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@uninterrupted()
def _exchange(folder: Path, draft: Path, keeps: Callable[[Path], bool]) -> None:
    """Descriptions leave first and come last, so that a half-filled folder never looks whole."""
    kept, leaving = {x.name for x in contents(folder) if keeps(x)}, draft.with_name(LEAVING)

    def moving(of: Path) -> list[Path]:
        files = (x for x in contents(of) if x.name not in kept)
        return sorted(files, key=lambda x: x.suffix == ".json")

    moves = [(x, leaving / x.name) for x in reversed(moving(folder))]
    moves += [(leaving, draft.with_name(LEFT)), *((x, folder / x.name) for x in moving(draft))]
    leaving.mkdir()
    with ExitStack() as undo:
        for source, target in moves:
            undo.callback(source.rename(target).rename, source)
        undo.pop_all()
