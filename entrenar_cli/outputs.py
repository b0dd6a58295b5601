"""Checking, before the work, that its result can be written and will destroy nothing."""

from collections.abc import Iterable
from pathlib import Path

from engine.errors import InputError
from engine.formats.files import is_draft, refuse_overlap, require_writable, require_writable_folder
from engine.models.saving import is_model_file


def check_file(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if output.is_dir():
        raise InputError("the output must be a file, and this is a folder", output)
    refuse_overlap(output, inputs)
    if output.exists() and not output.is_file():
        raise InputError("the output must be an ordinary file", output)
    if output.exists() and not overwrite:
        raise InputError("it exists; choose another --output, or pass --overwrite", output)
    require_writable(output)


def check_model_folder(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    refuse_overlap(output, inputs)
    require_writable_folder(output)
    contents = sorted(path for path in output.glob("*") if not is_draft(path))
    if stranger := next((path for path in contents if not is_model_file(path)), None):
        message = f"it holds {stranger.name}, which is not a model's file; choose another --output"
        raise InputError(message, output)
    if contents and not overwrite:
        message = "a model is already here; choose another --output, or pass --overwrite"
        raise InputError(message, output)
