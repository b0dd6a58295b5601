"""A recipe's `export`: merging and quantizing what a run has trained."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from engine.backends.protocol import Backend
from engine.merge.writing import Merge
from engine.models.checkpoint import Checkpoint
from entrenar_cli.commands import merge
from entrenar_cli.commands.quantize import Quantization
from entrenar_cli.gates import Gate
from entrenar_cli.job import Job
from entrenar_cli.run_folder import RunFolder
from entrenar_cli.terminal import Terminal


class Exported(NamedTuple):
    type: str
    fields: dict[str, Any]
    text: str
    gates: dict[str, Gate]


def export_all(
    job: Job, folder: RunFolder, backend: Backend, terminal: Terminal
) -> Iterator[Exported]:
    model = replace(Checkpoint.open(str(folder.result)), name=str(folder.path))
    dtype = backend.precision(job.recipe.precision.compute)
    for export in job.recipe.export:
        output, *_ = folder.export_paths(export.type)
        terminal.say(f"export {export.type}")
        if output == folder.result:
            fields, text = dict[str, Any](output=str(output)), "It needs no merging."
        elif export.type == "merged":
            fields, text = merge.write(Merge.folding(model), output, backend, terminal)
        else:
            calibrating = job.train.examples if export.calibrate else []
            measuring = job.val.examples if job.val and export.max_kl is not None else []
            quantization = Quantization(model, export.type, output, backend, dtype)
            fields, text = quantization.run(calibrating, measuring, terminal)
        gates = (
            {}
            if export.max_kl is None
            else {f"{export.type}.kl": Gate(fields["kl"], export.max_kl)}
        )
        yield Exported(export.type, fields, text, gates)
