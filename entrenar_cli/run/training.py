"""The leader's part of a run that holds the model: its progress, checkpoints and result."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from engine.errors import InputError, RunError
from engine.formats.weights import reoriented
from engine.signals import uninterrupted
from engine.train.loop import EvalRecord, NotFiniteError, StepRecord
from engine.train.rewards import RewardError
from entrenar_cli.data_notes import places
from entrenar_cli.progress import progress
from entrenar_cli.recipe.task import STEP_METRICS
from entrenar_cli.run.folder import RunFolder
from entrenar_cli.run.learning import Learning
from entrenar_cli.run.state import Sample
from entrenar_cli.self_check import warn_of_fallbacks
from entrenar_cli.terminal import counted, size

SECONDS_BETWEEN_CHECKPOINTS = 600
EVEN_STEPS = 10  # in a row, whose rewards tell no answer from another, before that is said


def _listed(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {x:z.4f}" for name, x in scores.items())


class Training:
    def __init__(self, learning: Learning, folder: RunFolder):
        self.learning, self.folder, self.terminal = learning, folder, learning.terminal
        self.job, self.slots, self.trainer = learning.job, learning.slots, learning.trainer
        self.state = state = learning.state
        self._saved_step, self._saved_at = state.progress.step, time.monotonic()
        self._even_steps, self._fallbacks_told, stop_ids = 0, set[str](), []
        with suppress(InputError):  # there may be no tokenizer
            stop_ids = self.job.encoder.stop_ids()
        self._base = self.job.tuning.origin(stop_ids, self.job.recipe.task.name)

    def run(self, after_step: Callable[[], None]) -> None:
        try:
            self._note_fallbacks()
            self._train(after_step)
            self._conclude()
        except NotFiniteError as error:
            raise self._diverged(error) from None
        except (KeyboardInterrupt, RewardError):
            self._checkpoint()
            raise
        finally:
            self._note_peak()
            self._note_fallbacks()

    def _train(self, after_step: Callable[[], None]) -> None:
        job, done, loop = self.job, self.state.progress, self.learning.loop(self.folder.log)
        self._saved_at = time.monotonic()
        with progress(self.terminal, "step", job.schedule.steps, done.step) as advance:
            for record in loop:
                if isinstance(record, EvalRecord):
                    self.terminal.say(f"step {record.step}  validation: {_listed(record.scores)}")
                    continue
                advance(1, self._noted(record))
                self._note_fallbacks()
                if self._is_checkpoint_due(record.step):
                    self._checkpoint()
                after_step()
        if done.step < job.schedule.steps:
            waited = counted(done.since_best, "evaluation")
            self.terminal.say(
                f"stopping early: {job.recipe.best_metric} has not improved in {waited}"
            )
        self._checkpoint()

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

    def _note_fallbacks(self) -> None:
        fallbacks = self.trainer.backend.fallbacks
        new = {name: x for name, x in fallbacks.items() if name not in self._fallbacks_told}
        warn_of_fallbacks(new, self.terminal)
        self._fallbacks_told |= new.keys()
        self.state.fallbacks |= new

    def _conclude(self) -> None:
        """Saves the result and measures it. The trainer's weights are ruined."""
        self.learning.return_to_best()
        self._save(self.folder.result)
        self.learning.measure()
        if self.job.questions:
            with suppress(RunError):  # an answer that is not finite costs only the report's samples
                self.state.samples = self._samples()

    def _samples(self) -> list[Sample]:
        """Those from before the training come last too, so that they do not delay its start."""
        job, answering, decode = (
            self.job,
            self.learning.answering,
            self.job.encoder.tokenizer.decode,
        )
        after, model = answering.samples(self.terminal), answering.model
        base = job.tuning.base_weights()
        self.trainer.load(job.tuning.first_values(model, self.slots, base, self.trainer.seed))
        rows = zip(job.questions, answering.samples(self.terminal), after, strict=False)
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
