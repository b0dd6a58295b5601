"""The training loop: optimizer steps and evaluations, as a stream of events."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from engine.data.dataset import batches
from engine.data.examples import Example
from engine.distributed.process_group import ProcessGroup
from engine.errors import RunError
from engine.events import EvalEvent, StepEvent, progress
from engine.formats.weights import Weights, check_shapes, reoriented
from engine.graph import dtypes
from engine.models.loading import load_weights, spare_names
from engine.train.checkpoints import Checkpoint
from engine.train.executor import Executor, PackedBatch
from engine.train.model_setup import ModelSetup
from engine.train.optimizers import Schedule
from engine.train.planner import Planner
from engine.train.scaler import LossScaler
from engine.train.statistics import improvement

Log = Callable[[StepEvent | EvalEvent], object]


class EarlyStopping(NamedTuple):
    """Stopping after `patience` evaluations in which a metric has not improved."""

    patience: int
    metric: str

    def improves(self, evaluation: EvalEvent, best: EvalEvent) -> bool:
        new, old = evaluation.scores[self.metric], best.scores[self.metric]
        return improvement(self.metric, new - old) > 0


@dataclass(frozen=True)
class TrainingArguments:
    """The data and the settings of the training loop."""

    train: Sequence[Example]
    val: Sequence[Example]
    schedule: Schedule
    batch_size: int
    seed: int
    shuffle: bool
    scaler: LossScaler  # as it starts; only fp16 uses it
    eval_every: int | None
    early_stopping: EarlyStopping | None


@dataclass
class TrainerState:
    """The counters of a run. The rate, the rows, dropout and sampling follow from its step."""

    step: int = 0
    updates: int = 0  # the steps that were not skipped
    idle: int = 0  # the updates that had nothing to learn from
    first_loss: float | None = None  # of the starting weights, on the first step's rows
    loss: float | None = None
    scores: dict[str, float] = field(default_factory=dict)  # of the last step
    tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0  # spent in steps
    evaluation: EvalEvent | None = None  # the latest
    best: EvalEvent | None = None  # under early stopping
    since_best: int = 0  # evaluations

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.tokens else 0.0


class ResumePoint(NamedTuple):
    """A checkpoint, whose files only rank 0 reads, with the state that it was saved in."""

    checkpoint: Checkpoint
    state: TrainerState
    loss_scale: tuple[float, int] | None  # with the steps since it changed


class DivergedError(RunError):
    """A loss, gradient or set of weights that training cannot continue from. All ranks raise it."""

    def __init__(self, message: str, examples: Sequence[Example] = ()):
        super().__init__(message)
        self.examples = examples  # of the step that could not be taken


class Trainer:
    """A model that is loaded on a device, and the loop that trains it. Every rank has one."""

    def __init__(
        self,
        planner: Planner,
        setup: ModelSetup,
        args: TrainingArguments,
        group: ProcessGroup,
        start: ResumePoint | None = None,
    ):
        self.setup, self.args, self.group, self.state = setup, args, group, TrainerState()
        self._next: tuple[list[Example], PackedBatch] | None = None  # the step that is prefetched
        self.model, self.objective = planner.step.model, planner.step.objective
        self.slots, self.backend = planner.step.weights.slots, planner.backend
        self.executor = Executor(planner, planner.plan, args.seed, group)
        with group.local_main_first():
            base = setup.base_weights()
        load_weights(self.model, base, self.backend)
        self.objective.load_models()
        if not start:
            self.executor.load(self.initial_weights())
        self._restore(start)
        self.executor.keep_reference(self.initial_weights)
        group.barrier()  # so that no run is replaced by one that a rank cannot load

    def train(
        self, log: Log, evaluate: Callable[[], dict[str, float]] = dict, last_step: int = 0
    ) -> Iterator[StepEvent | EvalEvent]:
        """Take the remaining steps, and yield an event after each step and each evaluation.

        `log` receives the event first, atomically with the update that it tells of.
        `evaluate` returns the present weights' metrics on the validation rows. It pauses at any
        `last_step`, which leaves the schedule as it is.
        """
        state, args = self.state, self.args
        rows, self._next, self._ended = self._batches(state.step), None, time.perf_counter()
        while True:
            if self._is_evaluation_due():
                self.objective.before_validation(self.executor)
                yield self._record_evaluation(evaluate(), log)
            if self.has_stalled or state.step >= (last_step or args.schedule.steps):
                return
            yield self._step(rows, log)

    @property
    def has_stalled(self) -> bool:
        """Whether early stopping has ended the training."""
        stopping = self.args.early_stopping
        return stopping is not None and self.state.since_best >= stopping.patience

    def precompute(self) -> None:
        """Before step 1, do the objective's own work, such as DPO's reference pass."""
        args, started = self.args, time.perf_counter()
        rows = min(len(args.train), args.schedule.steps * args.batch_size)
        first_epoch = islice(self._batches(0), math.ceil(rows / args.batch_size))
        if counts := self.objective.precompute(self.executor, first_epoch, args.val):
            with progress("reference row", rows + len(args.val)) as advance:
                for count in counts:
                    advance(count)
            self.state.seconds += time.perf_counter() - started

    def load_final_weights(self) -> None:
        """After the last step, load the best weights, or let the objective finish the last ones."""
        if self.state.best:
            self.executor.load_best()
        else:
            self.objective.finish(self.executor)

    def initial_weights(self) -> Weights:
        """Return the values that the trainable weights have before step 1."""
        base = self.setup.base_weights()
        return self.setup.initial_weights(self.model, self.slots, base, self.args.seed)

    def loss_at(self, step: int) -> float:
        """Return the loss of the present weights on the rows of an earlier step."""
        rows = next(self._batches(step - 1))
        return self.executor.loss(step, self.objective.make_batch(self.executor, step, rows))

    def replay(self, step: int, start: ResumePoint | None) -> None:
        """Return to the weights of an earlier step, by training again from `start` or from 0."""
        args, state = self.args, self.state
        self.executor.restart(self.initial_weights())
        try:
            self._restore(start)
            if not start:
                self.precompute()
            self.args, done = replace(args, val=(), early_stopping=None), self.state.step
            if done < step:
                with progress("replayed step", step, done) as advance:
                    for _ in islice(self.train(log=lambda event: None), step - done):
                        advance(1)
        finally:
            self.args, self.state = args, state

    def warm_up(self) -> None:
        """Run every program on a few rows, so that its kernels are cached. It ruins the weights.

        It takes two steps, since CUDA's autotuner needs an adapter that is no longer zero.
        """
        args = self.args
        self.args = replace(
            args,
            train=args.train[: args.batch_size],
            val=args.val[: 2 * self.group.size],
            schedule=Schedule("constant", args.schedule.peak, steps=2, warmup=0),
            early_stopping=None,
        )
        self.precompute()
        list(self.train(log=lambda event: None))
        if self.args.val:
            self.objective.evaluate(self.executor, self.args.val, 0, advance=lambda rows: None)
        self.executor.update(1, lr=0.0, norm=math.inf)  # as a step that overflows does

    def _restore(self, start: ResumePoint | None) -> None:
        executor = self.executor
        self.state = start.state if start else TrainerState()
        executor.scaler = replace(self.args.scaler) if self.model.dtype == dtypes.float16 else None
        if not start:
            return

        def saved(kind: str) -> Weights:
            tensors = reoriented(start.checkpoint.tensors(kind), self.slots)
            shapes = {name: slot.shape for name, slot in self.slots.items()}
            untrained = self.model.buffers() | spare_names(self.model.config)  # in a whole model
            found = {name: x for name, x in tensors.shapes.items() if name not in untrained}
            check_shapes(found, shapes, start.checkpoint.folder)
            return tensors

        executor.load_state(saved)
        self.objective.state_dict = self.group.broadcast_object(start.checkpoint.objective_state)
        if executor.scaler and start.loss_scale:
            executor.scaler.scale, executor.scaler.streak = start.loss_scale

    def _batches(self, done: int) -> Iterator[list[Example]]:
        """Return the rows of each step after the first `done`."""
        args, seed = self.args, self.args.seed if self.args.shuffle else None
        return batches(args.train, args.batch_size, seed, done, self.objective.repeats)

    def _is_evaluation_due(self) -> bool:
        step, latest, args = self.state.step, self.state.evaluation, self.args
        is_due = step == args.schedule.steps or (args.eval_every and step % args.eval_every == 0)
        return bool(args.val and is_due) and step > (latest.step if latest else 0)

    def _pack(self, step: int, rows: Iterator[list[Example]]) -> tuple[list[Example], PackedBatch]:
        examples = next(rows)
        batch = self.objective.make_batch(self.executor, step, examples)
        return examples, self.executor.prepare(step, batch)

    def _prefetch(self, step: int, rows: Iterator[list[Example]]) -> None:
        if step <= self.args.schedule.steps and not self.objective.is_online:
            self._next = self._pack(step, rows)

    def _step(self, rows: Iterator[list[Example]], log: Log) -> StepEvent:
        executor, state, started = self.executor, self.state, time.perf_counter()
        step, scale = state.step + 1, executor.scaler.scale if executor.scaler else None
        (source_rows, packed), self._next = self._next or self._pack(step, rows), None
        norm, sums, computed = executor.accumulate(packed, partial(self._prefetch, step + 1, rows))
        if not math.isfinite(loss := sums.pop("loss")):
            raise DivergedError(f"the loss is {loss} at step {step}", source_rows)
        if not (is_finite := math.isfinite(norm)) and scale is None:
            raise DivergedError(f"the gradient norm is {norm} at step {step}", source_rows)
        examples = [*packed.batch.examples, *packed.batch.idle]
        with self.group.atomic():
            executor.update(state.updates + 1, lr := self.args.schedule.rate(step), norm)
            previous, self._ended = self._ended, time.perf_counter()
            event = StepEvent(
                step,
                loss,
                norm if is_finite else None,
                lr,
                tokens=sum(map(len, examples)),
                trained_tokens=sum(len(x.scored) for x in examples),
                computed_tokens=computed,
                seconds=self._ended - previous,
                loss_scale=scale,
                scores={**packed.batch.scores, **sums},
            )
            state.step, state.loss, state.scores = step, loss, dict(event.scores)
            state.first_loss = loss if step == 1 else state.first_loss
            state.updates += is_finite
            state.idle += is_finite and 0 in (norm, event.scores.get("reward_std"))
            state.tokens += event.tokens
            state.computed_tokens += computed
            state.seconds += self._ended - started
            log(event)
        return event

    def _record_evaluation(self, scores: dict[str, float], log: Log) -> EvalEvent:
        state, stopping = self.state, self.args.early_stopping
        if not math.isfinite(loss := scores.get("eval_loss", 0)):
            raise DivergedError(f"the validation loss is {loss} at step {state.step}")
        with self.group.atomic():
            state.evaluation = event = EvalEvent(state.step, scores)
            if stopping:
                state.since_best += 1
                if state.best is None or stopping.improves(event, state.best):
                    state.best, state.since_best = event, 0
                    self.executor.save_best()
            log(event)
        return EvalEvent(state.step, dict(scores))  # a listener may change its own
