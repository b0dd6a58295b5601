"""The training loop, as a stream of what happened."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from engine.data.examples import Example
from engine.errors import RunError
from engine.train.evaluation import Evaluator
from engine.train.schedule import Schedule
from engine.train.trainer import Trainer


class StepRecord(NamedTuple):
    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    trained_tokens: int
    seconds: float  # since the previous step ended


class EvalRecord(NamedTuple):
    step: int
    eval_loss: float


def train(
    trainer: Trainer,
    batches: Iterable[Sequence[Example]],
    schedule: Schedule,
    evaluator: Evaluator | None,
    eval_every: int | None,
) -> Iterator[StepRecord | EvalRecord]:
    previous = time.perf_counter()
    for step, batch in zip(range(1, schedule.steps + 1), batches, strict=False):
        lr = schedule.rate(step)
        trainer.accumulate(batch)
        loss, norm = trainer.update(lr)
        _require_finite(step, {"loss": loss, "gradient norm": norm})
        now = time.perf_counter()
        trained = sum(example.trained_count for example in batch)
        yield StepRecord(step, loss, norm, lr, sum(map(len, batch)), trained, now - previous)
        previous = now
        if evaluator and (step == schedule.steps or (eval_every and step % eval_every == 0)):
            loss = evaluator().loss
            _require_finite(step, {"validation loss": loss})
            yield EvalRecord(step, loss)


def _require_finite(step: int, values: dict[str, float]) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            advice = "try a lower optimizer.lr" if step > 1 else "the weights may be damaged"
            raise RunError(f"the {name} is {value} at step {step}; {advice}")
