"""entrenar train."""

import math
import os
import platform
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from engine.backends.protocol import Backend
from engine.data.dataset import batches
from engine.errors import InputError, RunError
from engine.formats.files import write_json
from engine.formats.peft import write_adapter
from engine.graph import dtypes
from engine.models.decoder import LanguageModel
from engine.models.loading import load_weights
from engine.nn import lora
from engine.nn.storage import TrainableWeights
from engine.runtime.devices import open_device
from engine.runtime.program import Arena
from engine.train.evaluation import Evaluator
from engine.train.loop import StepRecord, train
from engine.train.optimizers import OptimizerSettings
from engine.train.sft import Packer
from engine.train.trainer import Trainer
from entrenar_cli.job import Job
from entrenar_cli.progress import progress
from entrenar_cli.recipe.loading import LoadedRecipe
from entrenar_cli.recipe.schema import Recipe
from entrenar_cli.run_folder import RunFolder
from entrenar_cli.terminal import Terminal, counted, size


@dataclass
class _Tally:
    status: str = "failed"
    steps: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    tokens: int = 0
    seconds: float = 0.0  # spent in steps

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.tokens else 0.0


def run(loaded: LoadedRecipe, overwrite: bool, terminal: Terminal) -> None:
    recipe, origins = loaded
    with origins.blaming("device"):
        backend = open_device(recipe.device)
    with origins.blaming("precision"):
        dtype = _precision(recipe.precision, backend)
    recipe.output = recipe.output or str(Path("runs", origins.file.stem).resolve())
    folder = RunFolder(Path(recipe.output), overwrite)
    folder.check(_inputs(recipe))
    job = Job.prepare(loaded, terminal)
    trainer, evaluator = _build(job, backend, dtype, terminal)

    tally = _Tally()
    with folder.claimed(job.recipe, terminal):
        try:
            _train(job, trainer, evaluator, folder, tally, terminal)
            tally.status = "completed"
        except KeyboardInterrupt:
            tally.status = "interrupted"
            raise
        finally:
            summary = _summary(job, tally, backend, dtype)
            write_json(folder.summary, summary)
    scores = f"loss {tally.loss:.4f}" + (f", eval_loss {tally.eval_loss:.4f}" if evaluator else "")
    terminal.result(
        summary,
        f"Trained for {counted(tally.steps, 'step')}: {scores}. "
        f"The adapter is in {os.path.relpath(folder.adapter)}",
    )


def _precision(name: str, backend: Backend) -> dtypes.DType:
    dtype = backend.precisions[0] if name == "auto" else dtypes.BY_NAME[name]
    if dtype not in backend.precisions:
        raise InputError(f"{name} is not supported on {backend.name}")
    return dtype


def _inputs(recipe: Recipe) -> list[Path]:
    paths = [recipe.data.train, recipe.data.val, recipe.model.path]
    if recipe.lora.init_from:
        paths += [recipe.lora.init_from, f"{recipe.lora.init_from}/adapter"]
    return [Path(path) for path in paths if path and Path(path).is_absolute()]


def _build(
    job: Job, backend: Backend, dtype: dtypes.DType, terminal: Terminal
) -> tuple[Trainer, Evaluator | None]:
    training, optimizer = job.recipe.training, job.recipe.optimizer
    model = LanguageModel(job.config, dtype)
    slots = lora.attach(model, job.lora)
    values = job.start.values(slots) if job.start else lora.initial_values(slots, training.seed)
    micro_tokens = (
        backend.micro_tokens if training.micro_tokens == "auto" else training.micro_tokens
    )
    settings = OptimizerSettings(
        name=optimizer.name,
        betas=(optimizer.betas[0], optimizer.betas[1]),
        eps=optimizer.eps,
        momentum=optimizer.momentum,
        weight_decay=optimizer.weight_decay,
        clip=optimizer.clip,
    )
    arena = Arena(backend)
    packer = Packer.for_data(job.train.examples, training.batch_size, micro_tokens, backend)
    trainer = Trainer(model, TrainableWeights(slots, values, backend), settings, packer, arena)
    evaluator = Evaluator(model, job.val.examples, micro_tokens, arena) if job.val else None
    trainable = sum(math.prod(slot.shape) for slot in slots.values())
    terminal.say(
        f"lora   rank {job.lora.rank}, alpha {job.lora.alpha:g}, {trainable:,} trainable weights"
    )
    terminal.say(
        f"steps  {job.schedule.steps:,} of {counted(training.batch_size, 'row')}, "
        f"{optimizer.name}, lr {job.schedule.peak:g} {job.schedule.kind}, "
        f"{counted(job.schedule.warmup, 'warm-up step')}"
    )
    terminal.say(
        f"device {backend.name}, {dtype.name}, {size(arena.nbytes)} planned for activations"
    )
    load_weights(model, job.files, backend)
    return trainer, evaluator


def _train(
    job: Job,
    trainer: Trainer,
    evaluator: Evaluator | None,
    folder: RunFolder,
    tally: _Tally,
    terminal: Terminal,
) -> None:
    training, backend = job.recipe.training, trainer.packer.backend
    order = batches(
        job.train.examples, training.batch_size, training.seed if job.recipe.data.shuffle else None
    )
    with progress(terminal, "step", job.schedule.steps) as advance:
        resumed = time.perf_counter()
        for record in train(trainer, order, job.schedule, evaluator, training.eval_every):
            folder.log(record._asdict())
            if isinstance(record, StepRecord):
                tally.steps, tally.loss = record.step, record.loss
                tally.tokens += record.tokens
                tally.seconds += time.perf_counter() - resumed
                advance(
                    1,
                    f"loss {record.loss:.4f}  {tally.tokens_per_second:,.0f} tok/s  "
                    f"{size(backend.peak_bytes())}",
                )
                # Before the last evaluation, which may be long.
                if record.step == job.schedule.steps:
                    _save(job, trainer.weights, folder)
            else:
                tally.eval_loss = record.eval_loss
                terminal.say(f"step {record.step}  eval_loss {record.eval_loss:.4f}")
            resumed = time.perf_counter()


def _save(job: Job, weights: TrainableWeights, folder: RunFolder) -> None:
    values = weights.by_name(weights.master)
    if not all(np.isfinite(matrix).all() for matrix in values.values()):
        raise RunError("training diverged in its last step; try a lower optimizer.lr")
    write_adapter(folder.adapter, job.lora, values, job.files)


def _summary(job: Job, tally: _Tally, backend: Backend, dtype: dtypes.DType) -> dict[str, Any]:
    datasets = {"train": job.train, "val": job.val}
    packages = ("entrenar", "numpy", "tokenizers")
    return {
        "status": tally.status,
        "steps": tally.steps,
        "loss": tally.loss,
        **({} if tally.eval_loss is None else {"eval_loss": tally.eval_loss}),
        "tokens_per_second": tally.tokens_per_second,
        "peak_bytes": backend.peak_bytes(),
        "device": backend.name,
        "precision": next(name for name, named in dtypes.BY_NAME.items() if named == dtype),
        "gates": {},
        "versions": {
            "python": platform.python_version(),
            **{name: version(name) for name in packages},
        },
        "revisions": {job.files.name: job.files.revision} if job.files.revision else {},
        "data_hashes": {role: data.sha256 for role, data in datasets.items() if data},
    }
