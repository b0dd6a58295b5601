"""`entrenar.quantize`: writing a model as GGUF or in NF4."""

import os
from collections.abc import Sequence
from pathlib import Path

from engine.data.examples import Example
from engine.data.formats.row_formats import DatasetKind
from engine.errors import InputError
from engine.events import Listener, warn
from engine.formats.files import StagedOutputs
from engine.models.pretrained import PretrainedModel
from engine.runtime.devices import open_device
from entrenar.api.arguments import refuse_given, require_choice, require_number
from entrenar.api.call import StrPath, api_call, releases_memory
from entrenar.choices import UNCALIBRATED, ComputeType, FileType
from entrenar.data.in_memory import Data, as_file
from entrenar.data_reader import Columns, DataReader
from entrenar.export.quantize import Quantization, describe
from entrenar.gates import Gate, all_passed, with_gates
from entrenar.out_of_memory import argument_remedies, suggesting_on_oom
from entrenar.results import Result

FOR_ADAPTERS = ("f16", "bf16", "q8_0")


@releases_memory
def quantize(
    model: StrPath,
    output: StrPath,
    *,
    type: str | None = None,
    adapter_only: bool = False,
    calibrate: Data | None = None,
    eval: Data | None = None,
    max_kl: float | None = None,
    column: Columns = None,
    encoding: str | None = None,
    base: StrPath | None = None,
    device: str = "auto",
    precision: str | None = None,
    overwrite: bool = False,
    on_event: Listener | None = None,
    progress: bool = False,
) -> Result:
    """Write a model as a GGUF file, by default in q4_k_m, or as a folder in NF4.

    `calibrate` is data for an importance matrix, and `eval` data on which to compare the copy with
    its source. If their KL divergence exceeds `max_kl`, nothing is written, and the result's
    `failure` says so.
    """
    with api_call(on_event, progress):
        kind = require_choice("type", type or ("f16" if adapter_only else "q4_k_m"), FileType)
        require_number("max_kl", max_kl)
        if eval is None:
            refuse_given("without ‹eval›", max_kl=max_kl)
        if eval is None and calibrate is None:
            reason = "without ‹eval› or ‹calibrate›"
            refuse_given(reason, precision=precision, column=column, encoding=encoding)
        if adapter_only or kind in UNCALIBRATED:
            reason = "with ‹adapter_only›" if adapter_only else f"on {kind}"
            refuse_given(reason, calibrate=calibrate)
        precision = require_choice("precision", precision or "auto", ComputeType)
        given = {"calibrate": calibrate, "eval": eval}
        files = {name: as_file(data, name) for name, data in given.items() if data is not None}
        backend, output = open_device(str(device).lower()), Path(output).expanduser()
        source = _open(os.fspath(model), os.fspath(base) if base else None, kind, adapter_only)
        if not source.config.has_lm_head and "eval" in files:
            result = "predicts labels" if source.config.labels else "gives vectors"
            problem = f"‹eval› compares next tokens, and this model {result}"
            raise InputError(f"{problem}; run eval on the result", source.name)
        dtype = backend.precision(precision, source.config.overflows_fp16)
        quantization = Quantization(source, kind, output, backend, dtype, adapter_only)
        quantization.check([*source.files(), *files.values()], overwrite)
        if quantization.metadata:
            warn(*quantization.metadata.warnings)
        rows = {name: _examples(source, file, column, encoding) for name, file in files.items()}
        without = (f"no ‹{name}›, which loads the whole model" for name in files)
        remedies = argument_remedies(backend, precision if files else None, *without)
        with suggesting_on_oom(remedies), StagedOutputs() as staging:
            fields = quantization.run(rows.get("calibrate", []), rows.get("eval", []), staging)
            gates = {} if max_kl is None else {"kl": Gate(fields["kl"], max=max_kl)}
            if not all_passed(gates):
                staging.cancel()
                fields |= dict.fromkeys(fields.keys() & {"output", "modelfile"})
    return with_gates(fields, describe(fields), gates)


def _open(name: str, base: str | None, kind: str, adapter_only: bool) -> PretrainedModel:
    model = PretrainedModel.open(name, base)
    if model.adapter is None and (base or adapter_only):
        argument = "‹adapter_only›" if adapter_only else "‹base›"
        raise InputError(f"{argument} needs an adapter, and this is a whole model", name)
    if adapter_only and kind not in FOR_ADAPTERS:
        raise InputError(f"with ‹adapter_only›, ‹type› must be one of {', '.join(FOR_ADAPTERS)}")
    return model


def _examples(
    model: PretrainedModel, file: Path, column: Columns, encoding: str | None
) -> Sequence[Example]:
    reader = DataReader.of(model.name, model, file).with_options(column, encoding)
    kind = DatasetKind.EVALUATION if model.config.has_lm_head else DatasetKind.TEXTS
    return reader.dataset(file, kind).examples
