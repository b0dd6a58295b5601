"""A recipe's `export`: merging and quantizing what a run has trained."""

from dataclasses import replace
from typing import Any

from engine.backends.protocol import Backend
from engine.formats.files import Replacements
from engine.merge.writing import Merge
from entrenar_cli.commands import merge
from entrenar_cli.commands.quantize import Quantization, describe
from entrenar_cli.job import Job
from entrenar_cli.outputs import check_model_folder
from entrenar_cli.recipe.schema import Export
from entrenar_cli.run.folder import RunFolder
from entrenar_cli.terminal import Terminal


def write(
    export: Export,
    job: Job,
    folder: RunFolder,
    drafts: Replacements,
    backend: Backend,
    terminal: Terminal,
) -> tuple[dict[str, Any], str]:
    """Add an export's files to `drafts`, and return its result's fields and text."""
    model = replace(job.open_result(folder.result), name=str(folder.path))
    output, *_ = folder.export_paths(export.type)
    terminal.say(f"export {export.type}")
    if folder.is_result(export.type):
        return {"output": str(output)}, "It needs no merging."
    if output.is_dir():
        check_model_folder(output, [], overwrite=True)
    if export.type == "merged":
        draft = drafts.draft_for(output)
        fields, text = merge.write(Merge.folding(model), draft, backend, terminal)
        return fields | {"output": str(output)}, text.replace(str(draft), str(output))
    calibrating = job.train.examples if export.calibrate else []
    measuring = job.val.examples if job.val and export.max_kl is not None else []
    dtype = backend.precision(job.recipe.precision.compute, job.config.overflows_fp16)
    quantization = Quantization(model, export.type, output, backend, dtype)
    fields = quantization.run(calibrating, measuring, drafts, terminal)
    return fields, describe(fields)
