"""A run from its first step to its gates. Each stage skips what an earlier process has done."""

import gc
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from engine.backends.protocol import Backend
from engine.distributed.process_group import default_group, rank_zero_only
from engine.errors import InputError, RunError
from engine.events import EvalEvent, StepEvent, emit, info, progress, warn
from engine.formats.files import atomic_write, write_json
from engine.formats.weights import NotFiniteError, reoriented
from engine.host.interrupts import MidUpdateInterrupt, TimeLimitInterrupt, time_limit, uninterrupted
from engine.train.rewards import RewardError
from engine.train.trainer import DivergedError, Trainer
from entrenar.evaluation.answer_metrics import MetricError
from entrenar.gates import Gate, all_passed, with_gates
from entrenar.job.job import Job
from entrenar.job.self_check import warn_of_fallbacks
from entrenar.recipe.loading import flattened
from entrenar.results import Result, RunInterrupt
from entrenar.run import divergence
from entrenar.run.exports import forget_damaged_exports, write_exports
from entrenar.run.folder import RunFolder
from entrenar.run.inventory import inventory, is_sound_text
from entrenar.run.markdown_summary import write_markdown_summary
from entrenar.run.report import write_report
from entrenar.run.scoring import Scoring
from entrenar.run.state import RESULT, FinalScores, RunState
from entrenar.run.trackers import Trackers
from entrenar.text import counted, size, without_secrets

SECONDS_BETWEEN_CHECKPOINTS = 600
MOST_WARNINGS = 100  # that the summary keeps
TIED_STEPS = 10  # in a row whose answers all tie in reward, before a warning
TRACKER_SECONDS = {"completed": 60, "stopped": 60, "failed": 60}  # to wait for them at the end
HURRIED_SECONDS = 4  # the same, after an interrupt


class Run:
    """A run's folder and state. Every rank executes it alike, and only rank 0 writes."""

    def __init__(
        self,
        job: Job,
        backend: Backend,
        folder: RunFolder,
        state: RunState,
        trainer: Trainer | None,
        warnings: Sequence[str],
    ):
        """Without a `trainer`, the training is over. `warnings` grows as this launch gives more."""
        self.job, self.backend, self.folder, self.state = job, backend, folder, state
        self.trainer, self._trackers, self._warnings = trainer, Trackers(), warnings
        self._scoring, self._status = Scoring(job, backend, folder, state), "completed"
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()
        self._gates: dict[str, Gate] = {}
        if trainer:
            stop_ids = []
            with suppress(InputError):  # there may be no tokenizer
                stop_ids = job.tokenizer.stop_ids() if job.config.has_lm_head else []
            self._base = job.setup.origin(stop_ids, job.recipe.task.name)

    def execute(self, deadline: float | None, share: float = 1) -> Result:
        """Train, measure and export, and return the summary. `deadline` is that of max_time.

        With a `share` below 1, it only takes that share of the steps, and validates.
        """
        try:
            with self._recording(), ExitStack() as limit:
                if self.trainer:
                    self._train(self.trainer, limit, deadline, share)
                    self.trainer = None
                if self._status == "stopped":
                    return Result(self.state.summary(self._status, {}))
                texts = self._export() or []
        except KeyboardInterrupt as interrupt:
            summary = self._summary_of_stop(interrupt)
            if isinstance(interrupt, TimeLimitInterrupt):
                return summary
            (stop := RunInterrupt(*interrupt.args)).summary = summary
            stop.add_note(str(summary.failure))
            raise stop from None
        lines = [*self._scoring.describe(), self._describe(), *texts]
        text = "\n".join(lines) if default_group().is_main else ""
        return with_gates(self.state.summary("completed", self._gates), text, self._gates)

    def _train(
        self, trainer: Trainer, limit: ExitStack, deadline: float | None, share: float
    ) -> None:
        try:
            self._record_device()
            deadline = deadline if trainer.group.is_main else None
            if not self._take_steps(trainer, limit, deadline, self._last_step(share)):
                trainer.objective.before_validation(trainer.executor)
                self.state.final = FinalScores(validation=self._scoring.validate(trainer))
                self._status = "stopped"
                return
            trainer.load_final_weights()
            divergence.require_trained(trainer, self.job, self.folder)
            self._save_result(trainer)
            self._scoring.finish(trainer)
            self._gather_fallbacks(trainer)
        except DivergedError as error:
            raise self._save_last_good(trainer, error) from None
        except (KeyboardInterrupt, RewardError, MetricError) as error:
            if not isinstance(error, MidUpdateInterrupt):
                self._save_checkpoint(trainer)
            raise
        finally:
            self._record_device()
        self._save_final_state()

    def _last_step(self, share: float) -> int:
        """Return the step at a share of the run, or the first after the warm-up if later."""
        schedule = self.job.schedule
        return min(max(math.ceil(share * schedule.steps), schedule.warmup + 1), schedule.steps)

    def _take_steps(
        self, trainer: Trainer, limit: ExitStack, deadline: float | None, last_step: int
    ) -> bool:
        """Train up to a step, and save a checkpoint. Return whether the training is over."""
        job, state, tied_steps = self.job, trainer.state, 0
        log, validate = rank_zero_only(self.folder.log), partial(self._scoring.validate, trainer)
        if not state.step:
            trainer.precompute()
        self._saved_at = time.monotonic()
        with progress("step", last_step, state.step) as advance:
            for event in trainer.train(log, validate, last_step):
                emit(event)
                if isinstance(event, EvalEvent):
                    info(f"step {event.step}  validation: {_listed(event.scores)}")
                    continue
                tied_steps = tied_steps + 1 if event.scores.get("reward_std") == 0 else 0
                self._warn_of_step(event, tied_steps)
                advance(1, self._describe_step(event))
                self._record_device()
                if self._is_checkpoint_due(event.step):
                    self._save_checkpoint(trainer)
                self._trackers.poll()
                if deadline is not None:  # only from here on, so that every attempt gets somewhere
                    limit.enter_context(time_limit(deadline))
                    deadline = None
        if trainer.has_stalled and state.step < job.schedule.steps:
            waited = counted(state.since_best, "evaluation")
            info(f"stopping early: {job.recipe.best_metric} has not improved in {waited}")
        self._save_checkpoint(trainer)
        return trainer.has_stalled or state.step == job.schedule.steps

    def _warn_of_step(self, event: StepEvent, tied_steps: int) -> None:
        if event.grad_norm is None:
            cause = f"its gradient overflowed fp16 at a loss scale of {event.loss_scale:g}"
            warn(f"step {event.step} is skipped: {cause}")
        if tied_steps == min(TIED_STEPS, self.job.schedule.steps):
            tie = f"for {counted(tied_steps, 'step')}, all answers to a prompt have earned the same"
            warn(f"{tie} reward, which teaches nothing; see task.rewards and task.max_new_tokens")

    def _describe_step(self, event: StepEvent) -> str:
        scores = {name: event.scores[name] for name in self.job.recipe.task.step_metrics}
        speed, memory = self.state.progress.tokens_per_second, size(self.backend.peak_bytes())
        return f"{_listed({'loss': event.loss, **scores})}  {speed:,.0f} tok/s  {memory}"

    def _record_device(self) -> None:
        """Record the device's peak memory, its choices of kernels, and any fallbacks."""
        self.state.peak_bytes = max(self.state.peak_bytes, self.backend.peak_bytes())
        self.state.fallbacks |= self.backend.fallbacks
        self.state.kernel_choices |= self.backend.kernel_choices
        warn_of_fallbacks(self.backend.fallbacks)

    def _record_warnings(self) -> None:
        new = map(without_secrets, self._warnings)
        self.state.warnings = list(dict.fromkeys([*self.state.warnings, *new]))[:MOST_WARNINGS]

    def _is_checkpoint_due(self, step: int) -> bool:
        if step == self.job.schedule.steps:  # before the last evaluation, which may be long
            return True
        if every := self.job.save_every:
            return step % every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_CHECKPOINTS

    @rank_zero_only
    @uninterrupted()
    def _save_checkpoint(self, trainer: Trainer) -> None:
        """Save the last completed step. An evaluation that came after it would be repeated."""
        state, scaler, step = self.state, trainer.executor.scaler, self.state.progress.step
        if step == self._saved_step:
            return
        self._record_device()
        self._record_warnings()
        state.loss_scale = (scaler.scale, scaler.streak) if scaler else None
        tensors = {k: reoriented(x, trainer.slots) for k, x in trainer.executor.state().items()}
        if not self.job.recipe.lora:
            del tensors["weights"]  # which its model has
        # Weights that are not finite displace no checkpoint. The next loss will end the run.
        with suppress(NotFiniteError):
            self.folder.checkpoints.save(
                step,
                state.model_dump(),
                tensors,
                self.job.objective.state_dict,
                [self.folder.metrics],
                lambda staged: self._save_weights(trainer, staged / self.folder.result.name),
                self.job.recipe.training.keep,
            )
        self._saved_step, self._saved_at = step, time.monotonic()

    def _save_weights(self, trainer: Trainer, folder: Path, bases: Path | None = None) -> None:
        weights = trainer.executor.state()["weights"]
        self.job.setup.save(folder, weights, trainer.slots, self._base, bases)

    @rank_zero_only
    def _save_result(self, trainer: Trainer) -> None:
        """Save the adapter or the model. One that is there is this run's own, and is repaired."""
        with atomic_write(self.folder.result, keeps=is_sound_text) as staged:
            self._save_weights(trainer, staged, self.folder.labelled_base)

    def _save_last_good(self, trainer: Trainer, error: DivergedError) -> RunError:
        """Save the best or the last good weights, and return an error that says where they are."""
        folder, failure = self.folder, divergence.explain(error, trainer)
        step = divergence.load_last_good(trainer, folder)
        if step is not None and trainer.group.is_main:
            kind, best = folder.result.name, trainer.state.best
            place = folder.result if best else folder.last_good
            which = f"best {kind}" if best else f"last {kind} whose loss was finite"
            with suppress(NotFiniteError):
                self._save_weights(trainer, place)
                message = f"{failure.message} The {which}, as of step {step}, is in {place}"
                return RunError(message, failure.file)
        return failure

    def _gather_fallbacks(self, trainer: Trainer) -> None:
        if self.backend.needs_self_check:
            for fallbacks in trainer.group.all_gather_object(self.backend.fallbacks):
                self.backend.fallbacks |= fallbacks | self.backend.fallbacks  # our reasons stay

    @rank_zero_only
    def _save_final_state(self) -> None:
        state, result = self.state, inventory(self.folder.result.parent, [self.folder.result])
        if state.written.get(RESULT) != result:  # or it was only repaired
            state.exports = {}
        state.written[RESULT] = result
        self._record_warnings()
        state.write(self.folder.state)

    @rank_zero_only
    def _export(self) -> list[str]:
        job, folder, state = self.job, self.folder, self.state
        if job.recipe.export or job.other_models:
            gc.collect()  # the model that was trained
        forget_damaged_exports(folder, state)
        if self._scoring.is_incomplete:  # of a finished run, whose recipe asks for more now
            self._scoring.finish()
            state.write(folder.state)
        self._gates, texts = write_exports(job, self.backend, folder, state, self._scoring)
        return texts

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """Start the trackers. However the block ends, they, the summary and the report say so."""
        state, folder = self.state, self.folder
        if default_group().is_main:
            run = {"id": state.id, "folder": str(folder.path), "step": state.progress.step}
            run["settings"] = flattened(state.identity.recipe)
            self._trackers.start(self.job.recipe.log, folder.metrics, run)
        try:
            yield
        except BaseException as error:
            with suppress(OSError, KeyboardInterrupt):  # the first error is the one to report
                self._record(_status_after(error))
            raise
        self._record(self._status)

    @rank_zero_only
    def _record(self, status: str) -> None:
        self._record_warnings()
        summary = self.state.summary(status, self._gates)
        try:
            with uninterrupted():
                write_json(self.folder.summary, Result(summary))
                write_markdown_summary(self.folder, self.state, status, self._gates)
                write_report(self.folder, self.state, summary, self._gates)
                if status == "completed" and all_passed(self._gates):
                    self.folder.remove_replaced(self.state.written.keys() - {RESULT})
                self.folder.warn_of_replaced()
        finally:
            self._trackers.close(Result(summary), TRACKER_SECONDS.get(status, HURRIED_SECONDS))

    def _summary_of_stop(self, interrupt: KeyboardInterrupt) -> Result:
        status, step = _status_after(interrupt), self._saved_step
        cause = "interrupted" if status == "interrupted" else "training.max_time ran out"
        saved = f"; step {step:,} is saved, and ‹resume› goes on from there"
        failure = cause + (saved if step else " before the first step was saved")
        return Result(self.state.summary(status, {}), failure=failure)

    def _describe(self) -> str:
        metrics, best, result = self.state.metrics(), self.state.progress.best, self.folder.result
        skipped = f" ({count:,} skipped)" if (count := metrics["skipped_steps"]) else ""
        names = (x for x in ("loss", *self.job.recipe.validation_metrics) if x in metrics)
        scores = ", ".join(f"{name} {metrics[name]:z.4f}" for name in names)
        kept = f" of step {best.step:,}" if best else ""
        place = f"The {result.name}{kept} is in {os.path.relpath(result)}"
        return f"Trained for {counted(metrics['steps'], 'step')}{skipped}: {scores}. {place}"


def _status_after(error: BaseException) -> str:
    if isinstance(error, TimeLimitInterrupt):
        return "out_of_time"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def _listed(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {x:z.4f}" for name, x in scores.items())
