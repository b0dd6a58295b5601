"""The training loop, as a stream of what happened."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from engine.data.examples import Example
from engine.errors import RunError
from engine.train.schedule import Schedule
from engine.train.trainer import Trainer


class StepRecord(NamedTuple):
    step: int
    loss: float
    grad_norm: float | None  # None: it overflowed, and the step was skipped
    lr: float
    tokens: int
    trained_tokens: int
    seconds: float  # since the previous step ended
    loss_scale: float | None


class EvalRecord(NamedTuple):
    step: int
    eval_loss: float


class NotFiniteError(RunError):
    """A step that could not be taken. The trainer is as the step before left it."""

    def __init__(self, quantity: str, value: float, step: int, examples: Sequence[Example]):
        super().__init__(f"the {quantity} is {value} at step {step}")
        self.step, self.examples = step, examples


def train(
    trainer: Trainer,
    batches: Iterable[Sequence[Example]],
    schedule: Schedule,
    eval_every: int | None,
) -> Iterator[StepRecord | EvalRecord]:
    previous = time.perf_counter()
    for step, batch in zip(range(1, schedule.steps + 1), batches, strict=False):
        lr, scale = schedule.rate(step), trainer.scaler.scale if trainer.scaler else None
        loss, norm, applied = trainer.step(step, batch, lr)
        if not math.isfinite(loss):
            raise NotFiniteError("loss", loss, step, batch)
        if not applied and scale is None:
            raise NotFiniteError("gradient norm", norm, step, batch)
        now = time.perf_counter()
        tokens, trained = sum(map(len, batch)), sum(example.trained_count for example in batch)
        yield StepRecord(
            step, loss, norm if applied else None, lr, tokens, trained, now - previous, scale
        )
        previous = now
        if trainer.evaluator and (
            step == schedule.steps or (eval_every and step % eval_every == 0)
        ):
            loss = trainer.evaluator().loss
            if not math.isfinite(loss):
                raise RunError(f"the validation loss is {loss} at step {step}")
            yield EvalRecord(step, loss)
