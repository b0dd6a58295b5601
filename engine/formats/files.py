"""Reading with errors that name the place, and writing whole or not at all."""

import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from engine.errors import InputError, NewerFormatError
from engine.formats.text import read_text
from engine.signals import uninterrupted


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


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Remove it, leaving no part under its name if this process is killed meanwhile."""
    if os.path.lexists(path):
        remove(draft := _draft_for(path, path.parent))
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


def is_draft(path: Path) -> bool:
    """Whether a process that was killed left this behind."""
    return bool(re.fullmatch(r"\..+\.[0-9]+\.partial", path.name))


def _draft_for(path: Path, folder: Path) -> Path:
    """Machines that share a folder may have processes with the same id."""
    return folder / f".{path.name}.{zlib.crc32(os.uname().nodename.encode())}.{os.getpid()}.partial"


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """A failed write names no file, or only a draft."""
    try:
        yield
    except OSError as error:
        if error.filename is None or ".partial" in str(error.filename):
            error.filename = str(path)
        raise


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a name to write a file or folder under. It replaces `path` only if all goes well.

    A folder that exists is filled instead, as it may be a mount point or someone's working folder.
    """
    path = path.resolve()
    draft = _draft_for(path, path if path.is_dir() else path.parent)
    try:
        with naming_failures(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(draft)
            yield draft
            for part in (*draft.rglob("*"), draft):
                _sync(part)
            if draft.parent != path:
                draft.replace(path)
            else:
                with uninterrupted():
                    _exchange(path, draft)
            _sync(draft.parent)
    finally:
        if draft.exists():
            remove(draft)


def _sync(path: Path) -> None:
    """Or a machine that loses power could keep the new name without its content."""
    with suppress(*[OSError] * path.is_dir()):  # not every file system syncs folders
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(folder: Path, draft: Path) -> None:
    """Descriptions leave first and come last, so that a half-filled folder never looks whole."""

    def contents(of: Path) -> list[Path]:
        return sorted((x for x in of.iterdir() if x != draft), key=lambda x: x.suffix == ".json")

    old, new, replaced = contents(folder), contents(draft), draft / ".replaced"
    replaced.mkdir()
    with ExitStack() as undo:
        for source, target in [*((x, replaced) for x in old[::-1]), *((x, folder) for x in new)]:
            undo.callback(source.rename(target / source.name).rename, source)
        undo.pop_all()
