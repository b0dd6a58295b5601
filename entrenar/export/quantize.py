"""Writing a quantized model, measuring it against its source, and describing it."""

import gc
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from engine.backends.protocol import Backend
from engine.data.examples import Example
from engine.errors import InputError
from engine.events import info, progress
from engine.formats import ollama
from engine.formats.files import StagedOutputs
from engine.graph.dtypes import DType
from engine.models.language_model import LanguageModel
from engine.models.loading import load_model
from engine.models.pretrained import PretrainedModel
from engine.models.runnable import open_runnable
from engine.quantize import evaluation, gguf, imatrix, nf4
from engine.quantize.gguf_metadata import GgufMetadata, gguf_metadata
from engine.quantize.report import Written
from engine.runtime.device_runner import DeviceRunner
from entrenar.outputs import check_file, check_model_folder
from entrenar.text import counted, size

WORST_SHOWN = 5


@dataclass(frozen=True)
class Quantization:
    """A model, and the type and the place of its quantized copy."""

    model: PretrainedModel
    type: str
    output: Path
    backend: Backend
    dtype: DType  # to calibrate and measure in
    adapter_only: bool = False

    @cached_property
    def metadata(self) -> GgufMetadata | None:
        if self.adapter_only or self.type == "nf4":
            return None
        model, tokenizer = self.model, self.model.example_tokenizer()
        return gguf_metadata(model.config, tokenizer, model.base.folder, model.name)

    def check(self, inputs: Sequence[Path], overwrite: bool) -> None:
        if self.type == "nf4":
            nf4.require_no_experts(self.model.config)
            if self.output.suffix == ".gguf":
                raise InputError("nf4 is a folder for transformers, not a GGUF file", self.output)
            return check_model_folder(self.output, inputs, overwrite)
        check_file(self.output, inputs, overwrite)
        if not self.adapter_only:
            if not ollama.can_quote(self.output.name):
                message = "a Modelfile cannot name this file; leave out the quote"
                raise InputError(message, self.output)
            check_file(ollama.path_beside(self.output), inputs, overwrite)

    def run(
        self, calibration: Sequence[Example], eval_rows: Sequence[Example], staging: StagedOutputs
    ) -> dict[str, Any]:
        """Stage the copy's files, compare it with its source, and return the result's fields."""
        importance = self._calibrate(calibration) if calibration else {}
        if self.metadata:
            self._write_modelfile(self.metadata, staging)
        staged = staging.stage(self.output)
        fields = self._fields(staged, self._write(staged, importance))
        if eval_rows:
            written, backend = open_runnable(str(staged)), self.backend
            load = partial(written.load, backend, self.dtype)
            info(f"measuring on {counted(len(eval_rows), 'row')}, with each model")
            with progress("row", 2 * len(eval_rows)) as advance:
                scores = evaluation.measure(self._load_source, load, eval_rows, backend, advance)
            fields |= scores._asdict()
        return fields

    def _load_source(self) -> LanguageModel:
        """Load the weights that are quantized, whatever base an adapter was trained on."""
        if self.adapter_only:
            return self.model.load(self.backend, self.dtype, as_trained=False)
        weights = self.model.merged_weights(DeviceRunner(self.backend))
        config = replace(self.model.config, saved_in_mxfp4=self.model.has_unchanged_mxfp4)
        return load_model(config, weights, None, self.backend, self.dtype)

    def _calibrate(self, examples: Sequence[Example]) -> gguf.Imatrix:
        used = imatrix.sample(examples)
        info(f"calibrating on {len(used):,} of {counted(len(examples), 'row')}")
        with progress("row", len(used)) as advance:
            importance = imatrix.importance_matrix(self._load_source(), used, self.backend, advance)
        gc.collect()  # the model
        return importance

    def _write(self, staged: Path, importance: gguf.Imatrix) -> list[Written]:
        model, metadata, on_device = self.model, self.metadata, DeviceRunner(self.backend)
        shapes = gguf.lora_factors(model).shapes if self.adapter_only else model.shapes()
        with progress(None, sum(map(math.prod, shapes.values()))) as advance:
            if self.type == "nf4":
                return nf4.write_model(staged, model, importance, on_device, advance)
            if metadata is None:
                return gguf.write_adapter(staged, model, self.type, advance)
            return gguf.write_model(
                staged, model, metadata, self.type, importance, on_device, advance
            )

    def _write_modelfile(self, metadata: GgufMetadata, staging: StagedOutputs) -> None:
        path = ollama.path_beside(self.output)
        if metadata.has_modelfile:
            staging.stage(path).write_text(metadata.modelfile(self.output), encoding="utf-8")
        else:  # and an earlier one would prompt this model wrongly
            staging.remove(path)

    def _fields(self, staged: Path, tensors: Sequence[Written]) -> dict[str, Any]:
        files = list(staged.iterdir()) if staged.is_dir() else [staged]
        worst = sorted((x for x in tensors if x.error), key=lambda x: -x.error)[:WORST_SHOWN]
        has_modelfile = self.metadata and self.metadata.has_modelfile
        return {
            "output": str(self.output),
            **({"modelfile": str(ollama.path_beside(self.output))} if has_modelfile else {}),
            "type": self.type,
            "bytes": sum(file.stat().st_size for file in files),
            "bits_per_weight": 8 * sum(x.nbytes for x in tensors) / sum(x.size for x in tensors),
            "tensor_types": dict(Counter(x.kind for x in tensors).most_common()),
            "worst_tensors": [{"name": x.name, "type": x.kind, "error": x.error} for x in worst],
        }


def describe(fields: dict[str, Any]) -> str:
    types = ", ".join(f"{count} {kind}" for kind, count in fields["tensor_types"].items())
    outcome = f"Wrote {fields['output']}" if fields["output"] else "Discarded"
    bits = f"{fields['bits_per_weight']:.2f} bits per weight"
    lines = [f"{outcome}: {size(fields['bytes'])}, {bits} (tensors: {types})"]
    if worst := fields["worst_tensors"]:
        width = max(len(x["name"]) for x in worst)
        lines.append("The largest errors, relative to each tensor's norm:")
        lines += [f"  {x['name']:<{width}}  {x['type']:<4}  {100 * x['error']:.3g}%" for x in worst]
    if "kl" in fields:
        lines += [
            f"Against the source, over {counted(fields['tokens'], 'token')}:",
            f"  KL divergence    {fields['kl']:.4g}",
            f"  top-1 agreement  {fields['top1_agreement']:.2%}",
            "  perplexity       {perplexity:.4f}, from {source_perplexity:.4f}".format(**fields),
        ]
    return "\n".join(lines)
