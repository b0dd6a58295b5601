"""Checks, before the work, that its result can be written and will destroy nothing.

Each check also removes the temporary files that killed commands have left beside the output.
"""

from collections.abc import Iterable
from pathlib import Path

from engine.errors import InputError
from engine.formats.files import contents, refuse_overlap, require_writable, require_writable_folder
from engine.formats.staging import remove_abandoned
from engine.models.saving import is_model_file


def check_file(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    if output.is_dir():
        raise InputError("the output must be a file, and this is a folder", output)
    refuse_overlap(output, inputs)
    if output.exists() and not output.is_file():
        raise InputError("the output must be an ordinary file", output)
    if output.exists() and not overwrite:
        raise InputError("it exists; choose another ‹output›, or pass ‹overwrite›", output)
    require_writable(output)
    remove_abandoned(output.resolve().parent)


def check_model_folder(output: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    refuse_overlap(output, inputs)
    require_writable_folder(output)
    files = contents(output)
    if other := next((path for path in files if not is_model_file(path)), None):
        message = f"it holds {other.name}, which is not a model's file; choose another ‹output›"
        raise InputError(message, output)
    if files and not overwrite:
        message = "a model is already here; choose another ‹output›, or pass ‹overwrite›"
        raise InputError(message, output)
    for folder in (output, output.resolve().parent):
        remove_abandoned(folder)
