"""A recipe's `export` and `gates`: merging and quantizing a result that has passed."""

from dataclasses import replace
from typing import Any

from engine.backends.protocol import Backend
from engine.events import info
from engine.formats.files import StagedOutputs
from entrenar.gates import Gate, all_passed
from entrenar.job.job import Job
from entrenar.outputs import check_model_folder
from entrenar.recipe.schema import Export
from entrenar.run.folder import RunFolder
from entrenar.run.inventory import inventory, is_intact, kept_in_repair
from entrenar.run.scoring import Scoring
from entrenar.run.state import RESULT, RunState


def forget_damaged_exports(folder: RunFolder, state: RunState) -> None:
    intact = {kind for kind in state.exports if is_intact(folder.path, state.written.get(kind))}
    state.exports = {kind: fields for kind, fields in state.exports.items() if kind in intact}


def write_exports(
    job: Job, backend: Backend, folder: RunFolder, state: RunState, scoring: Scoring
) -> tuple[dict[str, Gate], list[str]]:
    """Write the missing exports, none of which takes its name unless every gate passes.

    Returns the gates, and a description of each export that was written.
    """
    others = scoring.of_other_models()
    staged: dict[str, dict[str, Any]] = {}
    texts, gates = [], state.gates(job.recipe, staged, others)
    redone = (x for kind, x in state.written.items() if kind not in (RESULT, *state.exports))
    kept = {file for files in redone for file in kept_in_repair(folder.path, files)}
    with StagedOutputs(keeps=kept.__contains__) as staging:
        for export in job.recipe.export:
            if export.type not in state.exports and all_passed(gates):
                staged[export.type], text = _stage_export(export, job, backend, folder, staging)
                texts.append(text)
                if job.recipe.export_metrics(export.type):
                    output, *_ = folder.export_paths(export.type)
                    written = staging.staged.get(output, folder.result)
                    staged[export.type]["metrics"] = scoring.of_export(export.type, written)
                gates = state.gates(job.recipe, staged, others)
        if not all_passed(gates):
            staging.cancel()
            return gates, ["Nothing was exported."] * bool(job.recipe.export and not state.exports)
    folder.promote()
    for kind in staged:
        state.written[kind] = inventory(folder.path, folder.export_paths(kind))
    state.exports |= staged
    state.write(folder.state)
    return gates, texts


def _stage_export(
    export: Export, job: Job, backend: Backend, folder: RunFolder, staging: StagedOutputs
) -> tuple[dict[str, Any], str]:
    """Add an export's files to `staging`, and return its JSON fields and its description."""
    from engine.merge.writing import Merge  # other runs need not import these, and gguf
    from entrenar.export.merge import write_merge
    from entrenar.export.quantize import Quantization, describe

    model = replace(job.open_result(folder.result), name=str(folder.path))
    output, *_ = folder.export_paths(export.type)
    info(f"export {export.type}")
    if folder.is_result(export.type):
        return {"output": str(output)}, "It needs no merging."
    if output.is_dir():
        check_model_folder(output, [], overwrite=True)
    if export.type == "merged":
        merged = write_merge(Merge.of_adapter(model), path := staging.stage(output), backend)
        return {**merged, "output": str(output)}, merged.text.replace(str(path), str(output))
    calibration = job.train.examples if export.calibrate else []
    evaluation = job.val.examples if job.val and export.max_kl is not None else []
    quantization = Quantization(model, export.type, output, backend, job.dtype(backend))
    fields = quantization.run(calibration, evaluation, staging)
    return fields, describe(fields)
