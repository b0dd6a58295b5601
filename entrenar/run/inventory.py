"""A record of the files that a run wrote, which tells damaged files from edited ones."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from jinja2 import TemplateSyntaxError

from engine.data.chat.sandbox import Environment
from engine.formats.files import contents, sha256
from engine.formats.huggingface import CONFIG, WEIGHTS_INDEX

BINARY = (".safetensors", ".gguf", ".model")

# For each file, by its path in the run: a SHA-256, a size, or None for text, which may be edited.
Inventory: TypeAlias = dict[str, str | int | None]


def inventory(run: Path, outputs: Iterable[Path]) -> Inventory:
    files = (x for output in outputs for x in (output, *contents(output)) if x.is_file())
    return {str(x.relative_to(run)): sha256(x) if x.suffix in BINARY else None for x in files}


def is_intact(run: Path, written: Inventory | None) -> bool:
    return bool(written) and all(_matches(run / name, x) for name, x in (written or {}).items())


def kept_in_repair(run: Path, written: Inventory) -> set[Path]:
    """Return the files of an export that stay, with any edits, when it is written again.

    Its configuration goes with its weights, since others of another type may have replaced both.
    """
    has_other_weights = not all(_matches(run / name, x) for name, x in written.items() if x)
    files = ((run / name).resolve() for name in written)
    descriptions = (CONFIG, WEIGHTS_INDEX) if has_other_weights else ()
    return {file for file in files if is_sound_text(file) and file.name not in descriptions}


def is_sound_text(file: Path) -> bool:
    """Whether this is a text file with no sign of damage, which a repair therefore keeps."""
    if file.suffix in BINARY or not file.is_file():
        return False
    content = file.read_bytes()
    try:
        if file.suffix == ".json":
            json.loads(content)
        if file.suffix == ".jinja":
            Environment().parse(content.decode("utf-8-sig"))
    except (ValueError, RecursionError, TemplateSyntaxError):
        return False
    return bool(content) and b"\0" not in content


def _matches(file: Path, noted: str | int | None) -> bool:
    if noted is None:
        return is_sound_text(file)
    return file.is_file() and (noted == file.stat().st_size or noted == sha256(file))
