"""The part of a run that holds the model: from loading it to saving the result."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from engine.data.dataset import batches
from engine.data.examples import Example
from engine.errors import InputError, RunError
from engine.formats.weights import Weights, check_shapes, reoriented
from engine.graph import dtypes
from engine.models.loading import load_weights
from engine.signals import uninterrupted
from engine.train.loop import EarlyStopping, EvalRecord, Loop, NotFiniteError, StepRecord
from engine.train.rewards import RewardError
from engine.train.scaler import LossScaler
from engine.train.snapshots import Snapshot
from engine.train.trainer import Trainer
from entrenar_cli.data_notes import places
from entrenar_cli.fitting import Fitting
from entrenar_cli.progress import progress
from entrenar_cli.recipe.task import STEP_METRICS
from entrenar_cli.run.answers import Answering
from entrenar_cli.run.folder import RunFolder
from entrenar_cli.run.state import RunState, Sample
from entrenar_cli.terminal import Terminal, counted, size

SECONDS_BETWEEN_CHECKPOINTS = 600
EVEN_STEPS = 10  # in a row, whose rewards tell no answer from another, before that is said


def _listed(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {x:z.4f}" for name, x in scores.items())


def load_trainer(fitting: Fitting, snapshot: Snapshot | None, terminal: Terminal) -> Trainer:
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

    def saved(kind: str) -> Weights:
        assert snapshot is not None
        tensors = reoriented(snapshot.tensors(kind), slots)
        check_shapes(tensors.shapes, {name: x.shape for name, x in slots.items()}, snapshot.folder)
        return tensors

    def first_values() -> Weights:
        return job.tuning.first_values(fitting.model, slots, weights, trainer.seed)

    if snapshot:
        trainer.restore(saved)
        job.objective.memory = snapshot.memory
    else:
        trainer.load(first_values())
    trainer.remember_start(first_values)
    return trainer


class Training:
    def __init__(
        self,
        fitting: Fitting,
        snapshot: Snapshot | None,
        state: RunState,
        folder: RunFolder,
        terminal: Terminal,
    ):
        self.job, self.slots = fitting.job, fitting.slots
        self.state, self.folder, self.terminal = state, folder, terminal
        self.trainer = trainer = load_trainer(fitting, snapshot, terminal)
        if trainer.scaler and state.loss_scale:
            trainer.scaler.scale, trainer.scaler.streak = state.loss_scale
        self.answering = Answering(self.job, fitting.model, fitting.backend, trainer.arena)
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()
        self._even_steps, stop_ids = 0, []
        with suppress(InputError):  # there may be no tokenizer
            stop_ids = self.job.encoder.stop_ids()
        self._base = self.job.tuning.origin(stop_ids, self.job.recipe.task.name)

    def run(self, after_step: Callable[[], None]) -> None:
        try:
            self._train(after_step)
            self._conclude()
        except NotFiniteError as error:
            raise self._diverged(error) from None
        except (KeyboardInterrupt, RewardError):
            self._checkpoint()
            raise
        finally:
            self._note_peak()

    def _train(self, after_step: Callable[[], None]) -> None:
        job, settings, done = self.job, self.job.recipe.training, self.state.progress
        seed = settings.seed if job.recipe.data.shuffle else None
        if not done.step:
            self._prepare(batches(job.train.examples, settings.batch_size, seed))
        loop = Loop(
            self.trainer,
            job.schedule,
            batches(
                job.train.examples, settings.batch_size, seed, done.step, job.objective.repeats
            ),
            self.folder.log,
            self._scores if job.val else None,
            settings.eval_every,
            EarlyStopping(settings.patience, job.recipe.best_metric) if settings.patience else None,
            done,
        )
        self._saved_at = time.monotonic()
        with progress(self.terminal, "step", job.schedule.steps, done.step) as advance:
            for record in loop:
                if isinstance(record, EvalRecord):
                    self.terminal.say(f"step {record.step}  validation: {_listed(record.scores)}")
                    continue
                advance(1, self._noted(record))
                if self._is_checkpoint_due(record.step):
                    self._checkpoint()
                after_step()
        if done.step < job.schedule.steps:
            waited = counted(done.since_best, "evaluation")
            self.terminal.say(
                f"stopping early: {job.recipe.best_metric} has not improved in {waited}"
            )
        self._checkpoint()

    def _prepare(self, order: Iterator[list[Example]]) -> None:
        """For the rows that the run will reach. Its time counts as that of the steps."""
        job, started = self.job, time.perf_counter()
        size, val = job.recipe.training.batch_size, job.val.examples if job.val else []
        rows = min(len(job.train.examples), job.schedule.steps * size)
        if work := job.objective.preparation(
            self.trainer, islice(order, math.ceil(rows / size)), val
        ):
            with progress(self.terminal, "reference row", rows + len(val)) as advance:
                for count in work:
                    advance(count)
            self.state.progress.seconds += time.perf_counter() - started

    def _noted(self, record: StepRecord) -> str:
        if record.grad_norm is None:
            self.terminal.warn(
                f"step {record.step} is skipped: its gradient overflowed fp16 "
                f"at a loss scale of {record.loss_scale:g}"
            )
        self._even_steps = self._even_steps + 1 if record.scores.get("reward_std") == 0 else 0
        if self._even_steps == min(EVEN_STEPS, self.job.schedule.steps):
            self.terminal.warn(
                f"for {counted(self._even_steps, 'step')}, all answers to a prompt have earned the "
                "same reward, which teaches nothing; see task.rewards and task.max_new_tokens"
            )
        shown = {"loss": record.loss} | {
            k: x for k, x in record.scores.items() if k in STEP_METRICS
        }
        speed, memory = self.state.progress.tokens_per_second, self.trainer.backend.peak_bytes()
        return f"{_listed(shown)}  {speed:,.0f} tok/s  {size(memory)}"

    def _scores(self) -> dict[str, float]:
        assert self.job.val is not None
        scores = self.job.objective.validate(
            self.trainer, self.state.progress.step, self.job.val.examples
        )
        if self.job.recipe.training.best_metric == "exact_match":
            scores["exact_match"] = self.answering.exact_match(Terminal(quiet=True))
        return scores

    def _is_checkpoint_due(self, step: int) -> bool:
        if step == self.job.schedule.steps:  # before the last evaluation, which may be long
            return True
        if every := self.job.recipe.training.save_every:
            return step % every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS

    @uninterrupted()
    def _checkpoint(self) -> None:
        """Of the last completed step. An evaluation that came after it would be repeated."""
        state, scaler, step = self.state, self.trainer.scaler, self.state.progress.step
        if step == self._saved_step:
            return
        self._note_peak()
        state.loss_scale = (scaler.scale, scaler.streak) if scaler else None
        tensors = {kind: reoriented(x, self.slots) for kind, x in self.trainer.state().items()}
        keep = self.job.recipe.training.keep
        self.folder.checkpoints.save(
            step,
            state.model_dump(),
            tensors,
            self.job.objective.memory,
            [self.folder.metrics],
            keep,
        )
        self._saved_step, self._saved_at = step, time.monotonic()

    def _note_peak(self) -> None:
        self.state.peak_bytes = max(self.state.peak_bytes, self.trainer.backend.peak_bytes())

    def _conclude(self) -> None:
        """Saves the result and measures it. The trainer's weights are ruined."""
        state, job, trainer = self.state, self.job, self.trainer
        if state.progress.best:
            trainer.load(trainer.state()["best"])
        self._save(self.folder.result)
        if job.recipe.asks_exact_match and "exact_match" not in state.metrics():
            state.exact_match = self.answering.exact_match(self.terminal)
        if job.questions:
            with suppress(RunError):  # an answer that is not finite costs only the report's samples
                state.samples = self._samples()

    def _samples(self) -> list[Sample]:
        """Those from before the training come last too, so that they do not delay its start."""
        job, model, decode = self.job, self.answering.model, self.job.encoder.tokenizer.decode
        after = self.answering.samples(self.terminal)
        base = job.tuning.base_weights()
        self.trainer.load(job.tuning.first_values(model, self.slots, base, self.trainer.seed))
        rows = zip(job.questions, self.answering.samples(self.terminal), after, strict=False)
        return [
            Sample(prompt=decode(ids, markers=True), expected=answer or "", before=old, after=new)
            for (ids, answer), old, new in rows
        ]

    def _save(self, folder: Path) -> None:
        if not self.state.progress.updates:
            advice = "lower precision.initial_scale, or use bf16"
            raise RunError(f"every step overflowed, so nothing was learnt; {advice}")
        values = self.trainer.state()["weights"]
        if not all(np.isfinite(x).all() for name in values.forms for x in values.pieces(name)):
            raise RunError("the weights are no longer finite; try a lower optimizer.lr")
        self.job.tuning.save(folder, values, self.slots, self._base)

    def _diverged(self, error: NotFiniteError) -> RunError:
        """Saves the last good weights, and says what happened."""
        folder, has_learnt = self.folder, self.state.progress.updates
        rows = sorted(error.examples, key=lambda example: (example.file, example.line))
        causes = ["optimizer.lr is too high" if has_learnt else "the model's weights are damaged"]
        causes += ["activations are too large for fp16"] if self.trainer.scaler else []
        message = (
            f"{error.message}, whose rows are in {places(rows)}. Perhaps {' or '.join(causes)}."
        )
        with suppress(RunError):
            self._save(folder.last_good)
            message += (
                f" The {folder.result.name} as of step {error.step - 1} is in {folder.last_good}"
            )
        return RunError(message, rows[0].file)
