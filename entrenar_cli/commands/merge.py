"""entrenar merge."""

from pathlib import Path

from engine.errors import InputError
from engine.formats.files import refuse_overlap, require_writable_folder
from engine.graph import dtypes
from engine.merge.fold import fold, is_model_file
from engine.models.loading import Checkpoint
from entrenar_cli.terminal import Terminal, counted, size


def run(
    name: str,
    output: Path,
    base: str | None,
    dtype: str | None,
    overwrite: bool,
    terminal: Terminal,
) -> None:
    checkpoint = Checkpoint.open(name, base)
    if checkpoint.adapter is None:
        raise InputError("expected an adapter, or a run with one; this is a whole model", name)
    refuse_overlap(output, [checkpoint.adapter.folder, checkpoint.base.folder])
    _check_output(output, overwrite)
    terminal.say(f"base   {checkpoint.base.name}")
    folded = fold(checkpoint, output, dtypes.BY_NAME[dtype] if dtype else None)
    fields = {
        "output": str(output),
        "base": checkpoint.base.name,
        "dtype": folded.dtype.name,
        "bytes": folded.nbytes,
    }
    text = (
        f"Merged {counted(folded.layers, 'layer')} into {output}: "
        f"{size(folded.nbytes)} of {folded.dtype.name}"
    )
    terminal.result(fields, text)


def _check_output(output: Path, overwrite: bool) -> None:
    require_writable_folder(output)
    contents = sorted(output.iterdir()) if output.exists() else []
    if stranger := next((path for path in contents if not is_model_file(path)), None):
        raise InputError(
            f"it holds {stranger.name}, which is not a model's file; choose another --output",
            output,
        )
    if contents and not overwrite:
        raise InputError(
            "a model is already here; choose another --output, or pass --overwrite", output
        )
