"""The training loop, as a stream of what happened. It can be stopped anywhere, and go on later."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from engine.data.examples import Example
from engine.errors import RunError
from engine.train.schedule import Schedule
from engine.train.trainer import Prepared, Trainer


class StepRecord(NamedTuple):
    step: int
    loss: float
    grad_norm: float | None  # None: it overflowed, and the step was skipped
    lr: float
    tokens: int
    trained_tokens: int
    computed_tokens: int  # fewer than `tokens`, where prefixes are shared
    seconds: float  # since the previous step ended
    loss_scale: float | None
    scores: dict[str, float]  # the objective's own


@dataclass
class EvalRecord:
    step: int
    scores: dict[str, float]


@dataclass
class Progress:
    """With the trainer's tensors, the loss scale and the objective's memory, a run's state.

    The rate, the rows, dropout's masks and sampling follow from the seed and the step.
    """

    step: int = 0
    updates: int = 0  # the steps that were not skipped
    idle: int = 0  # the updates that had nothing to learn from
    first_loss: float | None = None  # of the starting weights, on the first step's rows
    loss: float | None = None
    scores: dict[str, float] = field(default_factory=dict)  # of the last step
    tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0  # spent in steps
    evaluation: EvalRecord | None = None  # the latest
    best: EvalRecord | None = None  # under early stopping
    since_best: int = 0  # evaluations

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.tokens else 0.0


LOWER_IS_BETTER = ("eval_loss", "mae")


class EarlyStopping(NamedTuple):
    patience: int
    metric: str

    def improves(self, record: EvalRecord, best: EvalRecord) -> bool:
        new, old = record.scores[self.metric], best.scores[self.metric]
        return new < old if self.metric in LOWER_IS_BETTER else new > old


class DivergedError(RunError):
    """A loss, gradient or set of weights that training cannot go on from. All ranks raise it."""

    def __init__(self, message: str, examples: Sequence[Example] = ()):
        super().__init__(message)
        self.examples = examples  # of the step that could not be taken


@dataclass
class Loop:
    trainer: Trainer
    schedule: Schedule
    batches: Iterator[Sequence[Example]]  # from the step after `progress` on
    log: Callable[[StepRecord | EvalRecord], None]
    evaluate: Callable[[], Mapping[str, float]] | None = None
    eval_every: int | None = None
    stopping: EarlyStopping | None = None
    progress: Progress = field(default_factory=Progress)
    _ahead: tuple[Sequence[Example], Prepared] | None = field(default=None, init=False)

    def __iter__(self) -> Iterator[StepRecord | EvalRecord]:
        """What a record tells of happens on all ranks and is logged, or not at all."""
        self._ended = time.perf_counter()
        while True:
            if self.evaluate and self._is_evaluation_due():
                yield self._evaluation(dict(self.evaluate()))
            is_impatient = self.stopping and self.progress.since_best >= self.stopping.patience
            if is_impatient or self.progress.step == self.schedule.steps:
                return
            yield self._step(self.progress.step + 1)

    def _is_evaluation_due(self) -> bool:
        step, latest = self.progress.step, self.progress.evaluation
        is_regular = self.eval_every is not None and step % self.eval_every == 0
        return (is_regular or step == self.schedule.steps) and step > (latest.step if latest else 0)

    def _prepared(self, step: int) -> tuple[Sequence[Example], Prepared]:
        trainer, batch = self.trainer, next(self.batches)
        return batch, trainer.prepare(step, trainer.objective.lesson(trainer, step, batch))

    def _look_ahead(self, step: int) -> None:
        if step <= self.schedule.steps and not self.trainer.objective.is_online:
            self._ahead = self._prepared(step)

    def _step(self, step: int) -> StepRecord:
        trainer, progress, started = self.trainer, self.progress, time.perf_counter()
        lr, scale = self.schedule.rate(step), trainer.scaler.scale if trainer.scaler else None
        batch, prepared = self._ahead or self._prepared(step)
        self._ahead = None
        norm, sums, computed = trainer.accumulate(prepared, partial(self._look_ahead, step + 1))
        lesson = prepared.lesson
        if not math.isfinite(loss := sums.pop("loss")):
            raise DivergedError(f"the loss is {loss} at step {step}", batch)
        if not (applies := math.isfinite(norm)) and scale is None:
            raise DivergedError(f"the gradient norm is {norm} at step {step}", batch)
        examples, scores = [*lesson.examples, *lesson.idle], {**lesson.scores, **sums}
        tokens, trained = sum(map(len, examples)), sum(len(x.scored) for x in examples)
        with trainer.team.together():
            trainer.update(progress.updates + 1, lr, norm)
            previous, self._ended = self._ended, time.perf_counter()
            seconds = self._ended - previous
            record = StepRecord(
                step,
                loss,
                norm if applies else None,
                lr,
                tokens,
                trained,
                computed,
                seconds,
                scale,
                scores,
            )
            progress.step, progress.loss, progress.scores = step, loss, scores
            progress.first_loss = loss if step == 1 else progress.first_loss
            progress.updates += applies
            progress.idle += applies and 0 in (norm, scores.get("reward_std"))
            progress.tokens += tokens
            progress.computed_tokens += computed
            progress.seconds += self._ended - started
            self.log(record)
        return record

    def _evaluation(self, scores: dict[str, float]) -> EvalRecord:
        progress, record = self.progress, EvalRecord(self.progress.step, scores)
        if not math.isfinite(loss := scores.get("eval_loss", 0)):
            raise DivergedError(f"the validation loss is {loss} at step {record.step}")
        with self.trainer.team.together():
            progress.evaluation = record
            if self.stopping:
                progress.since_best += 1
                if progress.best is None or self.stopping.improves(record, progress.best):
                    progress.best, progress.since_best = record, 0
                    self.trainer.keep_as_best()
            self.log(record)
        return record
