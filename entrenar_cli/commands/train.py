"""entrenar train."""

import gc
import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.dataset import batches
from engine.data.sources import matching_paths
from engine.errors import InputError, RunError
from engine.formats.files import write_json
from engine.graph import dtypes
from engine.models.loading import load_weights
from engine.runtime.devices import open_device
from engine.train.loop import NotFiniteError, StepRecord, train
from engine.train.scaler import LossScaler
from engine.train.trainer import Trainer
from entrenar_cli.commands.plan import report
from entrenar_cli.data_notes import places
from entrenar_cli.fitting import Fitting, collector_paused
from entrenar_cli.gates import Gate, as_fields, conclude
from entrenar_cli.job import Job
from entrenar_cli.progress import progress
from entrenar_cli.recipe.loading import LoadedRecipe
from entrenar_cli.recipe.schema import Recipe
from entrenar_cli.run_folder import RunFolder
from entrenar_cli.terminal import Terminal, as_json, counted, size

Save = Callable[[Path], None]


@dataclass
class _Tally:
    steps: int = 0
    skipped: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    tokens: int = 0
    seconds: float = 0.0  # spent in steps

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.tokens else 0.0


def run(loaded: LoadedRecipe, overwrite: bool, dry_run: bool, terminal: Terminal) -> None:
    recipe, origins = loaded
    with origins.blaming("device"):
        backend = open_device(recipe.device)
    recipe.output = recipe.output or str(Path("runs", origins.file.stem).resolve())
    folder = RunFolder(
        Path(recipe.output), overwrite, [x.type for x in recipe.export], whole=not recipe.lora
    )
    folder.check(_inputs(recipe))
    job = Job.prepare(loaded, terminal)
    with collector_paused():
        fitting = Fitting(job, backend, backend.available_bytes())
        if dry_run:
            job.warn_of_weights(terminal)
            return report(fitting, False, terminal)
        fitting.require_fit(terminal)
        gc.collect()  # the graphs that planning tried
    job.recipe.training.micro_tokens = fitting.plan.micro_tokens
    _announce(fitting, terminal)
    trainer = _load(fitting, terminal)

    save, tally = _saver(job, trainer), _Tally()
    with folder.claimed(job.recipe, terminal):
        summary = _summary(fitting, tally)
        with _recorded(summary, folder):
            try:
                _train(job, trainer, save, folder, tally, terminal)
            except NotFiniteError as error:
                raise _stopped(error, trainer, save, folder) from None
            finally:
                summary |= _summary(fitting, tally)
            texts, gates = [_describe(tally, job, folder)], dict[str, Gate]()
            if job.recipe.export:
                from entrenar_cli.exports import export_all

                del trainer, fitting, save
                gc.unfreeze()
                gc.collect()
                for kind, fields, text, bounds in export_all(job, folder, backend, terminal):
                    texts.append(text)
                    gates |= bounds
                    summary["exports"][kind], summary["gates"] = fields, as_fields(gates)
                    write_json(folder.summary, as_json(summary))
    conclude(summary, "\n".join(texts), gates, terminal)


@contextmanager
def _recorded(summary: dict[str, Any], folder: RunFolder) -> Iterator[None]:
    """Writes the summary, with how things ended."""
    try:
        yield
        summary["status"] = "completed"
    except KeyboardInterrupt:
        summary["status"] = "interrupted"
        raise
    finally:
        write_json(folder.summary, as_json(summary))


def _describe(tally: _Tally, job: Job, folder: RunFolder) -> str:
    steps = counted(tally.steps, "step") + (
        f" ({tally.skipped:,} skipped)" if tally.skipped else ""
    )
    scores = f"loss {tally.loss:.4f}" + (f", eval_loss {tally.eval_loss:.4f}" if job.val else "")
    result = f"The {folder.result.name} is in {os.path.relpath(folder.result)}"
    return f"Trained for {steps}: {scores}. {result}"


def _inputs(recipe: Recipe) -> list[Path]:
    data, model = recipe.data, recipe.model.path
    sources = data.all_sources().values()
    paths = [str(path) for x in sources if x.path for path in matching_paths(x.path)]
    paths += [model, f"{model}/model", str(data.chat_template)]
    if recipe.lora and recipe.lora.init_from:
        paths += [recipe.lora.init_from, f"{recipe.lora.init_from}/adapter"]
    return [path for path in map(Path, paths) if path.is_absolute() and path.exists()]


def _announce(fitting: Fitting, terminal: Terminal) -> None:
    job, recipe = fitting.job, fitting.job.recipe
    trainable = sum(math.prod(slot.shape) for slot in fitting.slots.values())
    base = ", on a base in nf4" if job.config.nf4_group else ""
    kind = "full  "
    if lora := job.tuning.settings:
        kind = f"{'dora' if lora.dora else 'lora'}   rank {lora.rank}, alpha {lora.alpha:g},"
    terminal.say(
        f"{kind} {trainable:,} trainable weights\n"
        f"steps  {job.schedule.steps:,} of {counted(recipe.training.batch_size, 'row')}, "
        f"{recipe.optimizer.name}, lr {job.schedule.peak:g} {job.schedule.kind}, "
        f"{counted(job.schedule.warmup, 'warm-up step')}\n"
        f"device {fitting.backend.name}, {dtypes.NAMES[fitting.model.dtype]}{base}\n"
        f"memory {fitting.describe()}"
    )


def _load(fitting: Fitting, terminal: Terminal) -> Trainer:
    job, slots, precision = fitting.job, fitting.slots, fitting.job.recipe.precision
    scaler = None
    if fitting.model.dtype == dtypes.float16:
        scaler = LossScaler(
            precision.initial_scale,
            precision.growth_factor,
            precision.backoff_factor,
            precision.growth_interval,
            precision.dynamic,
        )
    trainer = Trainer(fitting.planner, fitting.plan, scaler, job.recipe.training.seed)
    weights = job.tuning.base_weights()
    job.warn_of_untrained(weights, terminal)
    load_weights(fitting.model, weights, fitting.backend)
    trainer.load(job.tuning.first_values(fitting.model, slots, weights, trainer.seed))
    return trainer


def _train(
    job: Job, trainer: Trainer, save: Save, folder: RunFolder, tally: _Tally, terminal: Terminal
) -> None:
    training = job.recipe.training
    seed = training.seed if job.recipe.data.shuffle else None
    order = batches(job.train.examples, training.batch_size, seed)
    with progress(terminal, "step", job.schedule.steps) as advance:
        resumed = time.perf_counter()
        for record in train(trainer, order, job.schedule, training.eval_every):
            folder.log(record)
            if isinstance(record, StepRecord):
                tally.steps, tally.loss = record.step, record.loss
                tally.tokens += record.tokens
                tally.seconds += time.perf_counter() - resumed
                if record.grad_norm is None:
                    tally.skipped += 1
                    terminal.warn(
                        f"step {record.step} is skipped: its gradient overflowed fp16 "
                        f"at a loss scale of {record.loss_scale:g}"
                    )
                speed, memory = tally.tokens_per_second, size(trainer.backend.peak_bytes())
                advance(1, f"loss {record.loss:.4f}  {speed:,.0f} tok/s  {memory}")
                # Before the last evaluation, which may be long.
                if record.step == job.schedule.steps:
                    save(folder.result)
            else:
                tally.eval_loss = record.eval_loss
                terminal.say(f"step {record.step}  eval_loss {record.eval_loss:.4f}")
            resumed = time.perf_counter()


def _saver(job: Job, trainer: Trainer) -> Save:
    stop_ids = []
    with suppress(InputError):  # there may be no tokenizer
        stop_ids = job.encoder.stop_ids()
    base = job.tuning.origin(stop_ids)

    def save(folder: Path) -> None:
        if not trainer.updates:
            advice = "lower precision.initial_scale, or use bf16"
            raise RunError(f"every step overflowed, so nothing was learnt; {advice}")
        values = trainer.values()
        if not all(np.isfinite(x).all() for name in values.forms for x in values.pieces(name)):
            raise RunError("the weights are no longer finite; try a lower optimizer.lr")
        job.tuning.save(folder, values, trainer.graphs.weights.slots, base)

    return save


def _stopped(error: NotFiniteError, trainer: Trainer, save: Save, folder: RunFolder) -> RunError:
    """Saves the last good weights, and says what happened."""
    rows = sorted(error.examples, key=lambda example: (example.file, example.line))
    causes = ["optimizer.lr is too high" if trainer.updates else "the model's weights are damaged"]
    causes += ["activations are too large for fp16"] if trainer.scaler else []
    message = f"{error.message}, whose rows are in {places(rows)}. Perhaps {' or '.join(causes)}."
    with suppress(RunError):
        save(folder.last_good)
        message += f" The {folder.result.name} as of step {error.step - 1} is in {folder.last_good}"
    return RunError(message, rows[0].file)


def _summary(fitting: Fitting, tally: _Tally) -> dict[str, Any]:
    job, backend = fitting.job, fitting.backend
    recipe = job.recipe
    sources = recipe.data.all_sources().values()
    revisions = {job.files.name: job.files.revision} | {x.hub: x.revision for x in sources if x.hub}
    packages = {name: version(name) for name in ("entrenar", "numpy", "tokenizers")}
    return {
        "status": "failed",  # until all is done
        "steps": tally.steps,
        "skipped_steps": tally.skipped,
        "loss": tally.loss,
        **({} if tally.eval_loss is None else {"eval_loss": tally.eval_loss}),
        "tokens_per_second": tally.tokens_per_second,
        "peak_bytes": backend.peak_bytes(),
        "planned_bytes": fitting.plan.peak_bytes,
        "device": backend.name,
        "precision": dtypes.NAMES[fitting.model.dtype],
        "policy": fitting.policy_name,
        "gates": {},
        "exports": {},
        "versions": {"python": platform.python_version(), **packages},
        "revisions": {name: commit for name, commit in revisions.items() if commit},
        "data_hashes": {role: data.sha256 for role, data in job.datasets.items()},
    }
