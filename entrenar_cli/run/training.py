"""The part of a run that holds the model. Only the leader shows progress and saves anything."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from engine.errors import InputError, RunError
from engine.formats.files import written_aside
from engine.formats.weights import NotFiniteError, reoriented
from engine.signals import uninterrupted
from engine.train.loop import DivergedError, EvalRecord, StepRecord
from engine.train.rewards import RewardError
from entrenar_cli.data_notes import places
from entrenar_cli.progress import progress
from entrenar_cli.recipe.task import STEP_METRICS
from entrenar_cli.run.divergence import require_trained, return_to_last_good
from entrenar_cli.run.folder import RunFolder
from entrenar_cli.run.inventory import is_sound_text
from entrenar_cli.run.learning import Learning
from entrenar_cli.run.state import Sample
from entrenar_cli.self_check import warn_of_fallbacks
from entrenar_cli.terminal import counted, size

SECONDS_BETWEEN_CHECKPOINTS = 600
EVEN_STEPS = 10  # in a row, whose rewards tell no answer from another, before that is said


def _listed(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {x:z.4f}" for name, x in scores.items())


def follow(learning: Learning, after_step: Callable[[], None]) -> None:
    """A follower's whole part. What the leader saves, it asks for."""
    try:
        for record in learning.loop(log=lambda record: None):
            if isinstance(record, StepRecord):
                after_step()
        learning.return_to_best()
        require_trained(learning, None)
    except DivergedError:
        return_to_last_good(learning, None)
        raise
    learning.measure()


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
        except DivergedError as error:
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
        if not self.job.recipe.lora:
            del tensors["weights"]  # which its model has
        keep = self.job.recipe.training.keep
        # Weights that are not finite displace no checkpoint. The next loss will end the run.
        with suppress(NotFiniteError):
            self.folder.checkpoints.save(
                step,
                state.model_dump(),
                tensors,
                self.job.objective.memory,
                [self.folder.metrics],
                lambda draft: self._save(draft / self.folder.result.name),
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
        require_trained(self.learning, self.folder.checkpoints)
        self._save_result()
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
        after = answering.samples(self.terminal)
        self.trainer.load(self.learning.first_values())
        rows = zip(job.questions, answering.samples(self.terminal), after, strict=False)
        return [
            Sample(prompt=decode(ids, markers=True), expected=answer or "", before=old, after=new)
            for (ids, answer), old, new in rows
        ]

    def _save(self, folder: Path) -> None:
        self.job.tuning.save(folder, self.trainer.state()["weights"], self.slots, self._base)

    def _save_result(self) -> None:
        """One that is there already is this run's own, and is repaired."""
        with written_aside(self.folder.result, keeps=is_sound_text) as draft:
            self._save(draft)

    def _diverged(self, error: DivergedError) -> RunError:
        """Saves the best or the last good weights, and says what happened."""
        folder, done = self.folder, self.state.progress
        rows = sorted(error.examples, key=lambda example: (example.file, example.line))
        causes = ["optimizer.lr is too high" if done.updates else "the model's weights are damaged"]
        causes += ["activations are too large for fp16"] if self.trainer.scaler else []
        message = error.message + (f", whose rows are in {places(rows)}" if rows else "")
        message += f". Perhaps {' or '.join(causes)}."
        if (step := return_to_last_good(self.learning, folder.checkpoints)) is not None:
            place = folder.result if done.best else folder.last_good
            kind = folder.result.name
            which = f"best {kind}" if done.best else f"last {kind} whose loss was finite"
            with suppress(NotFiniteError):
                self._save(place)
                message += f" The {which}, as of step {step}, is in {place}"
        return RunError(message, rows[0].file if rows else None)
