"""What every rank does in a run: loading the model, taking the steps and measuring it."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import cast

from engine.data.dataset import batches
from engine.data.examples import Example
from engine.formats.weights import Weights, check_shapes, reoriented
from engine.graph import dtypes
from engine.models.loading import load_weights
from engine.nn.component import Slot
from engine.ranks.team import Team
from engine.train.loop import EarlyStopping, EvalRecord, Loop, Progress, StepRecord
from engine.train.scaler import LossScaler
from engine.train.snapshots import STATE, Snapshot, Snapshots
from engine.train.trainer import Trainer
from entrenar_cli.fitting import Fitting
from entrenar_cli.progress import progress
from entrenar_cli.run.answers import Answering
from entrenar_cli.run.state import RunState
from entrenar_cli.terminal import Terminal


def load_trainer(fitting: Fitting, snapshot: Snapshot | None, team: Team) -> Trainer:
    """Only the leader reads the snapshot."""
    job = fitting.job
    trainer = Trainer(
        fitting.planner, fitting.plan, _scaler(fitting), job.recipe.training.seed, team
    )
    with team.one_per_machine_first():
        weights = job.tuning.base_weights()
    load_weights(fitting.model, weights, fitting.backend)
    first_values = partial(
        job.tuning.first_values, fitting.model, fitting.slots, weights, trainer.seed
    )
    if snapshot:
        _restore(trainer, snapshot, fitting.slots)
    else:
        trainer.load(first_values())
    trainer.remember_start(first_values)
    return trainer


def _scaler(fitting: Fitting) -> LossScaler | None:
    precision = fitting.job.recipe.precision
    if fitting.model.dtype != dtypes.float16:
        return None
    return LossScaler(
        precision.initial_scale,
        precision.growth_factor,
        precision.backoff_factor,
        precision.growth_interval,
        precision.dynamic,
    )


def _restore(trainer: Trainer, snapshot: Snapshot, slots: Mapping[str, Slot]) -> None:
    def saved(kind: str) -> Weights:
        tensors = reoriented(snapshot.tensors(kind), slots)
        check_shapes(tensors.shapes, {name: x.shape for name, x in slots.items()}, snapshot.folder)
        return tensors

    trainer.restore(saved)
    trainer.objective.memory = trainer.team.told(lambda: snapshot.memory)


class Learning:
    def __init__(
        self,
        fitting: Fitting,
        snapshot: Snapshot | None,
        state: RunState | None,
        team: Team,
        terminal: Terminal,
    ):
        """The leader gives its state, and a follower takes a copy."""
        self.job, self.slots, self.terminal = fitting.job, fitting.slots, terminal
        self._fitting = fitting
        self.state = state = team.told(lambda: cast(RunState, state))
        self.trainer = trainer = load_trainer(fitting, snapshot, team)
        self._set_loss_scale(state.loss_scale)
        self.answering = Answering(self.job, fitting.model, fitting.backend, trainer.arena, team)
        team.meet()  # so that no run is replaced by one that a rank cannot load

    def loop(self, log: Callable[[StepRecord | EvalRecord], None]) -> Loop:
        job, settings, done = self.job, self.job.recipe.training, self.state.progress
        if not done.step:
            self._prepare(self._batches(0))
        return Loop(
            self.trainer,
            job.schedule,
            self._batches(done.step),
            log,
            self._scores if job.val else None,
            settings.eval_every,
            EarlyStopping(settings.patience, job.recipe.best_metric) if settings.patience else None,
            done,
        )

    def first_values(self) -> Weights:
        tuning, model = self.job.tuning, self._fitting.model
        return tuning.first_values(model, self.slots, tuning.base_weights(), self.trainer.seed)

    def loss_on_rows_of(self, step: int) -> float:
        """The loss of the present weights on the rows of a step that was taken."""
        rows = next(self._batches(step - 1))
        return self.trainer.loss(step, self.job.objective.lesson(self.trainer, step, rows))

    def replay(self, step: int, checkpoints: Snapshots | None) -> None:
        """Return to the weights of an earlier step, by training again from before it."""
        trainer, team, done, scale = self.trainer, self.trainer.team, Progress(), None
        trainer.restart(self.first_values())
        warn = self.terminal.warn
        if snapshot := team.told(lambda: checkpoints and checkpoints.newest_whole(warn, step)):
            state = team.told(lambda: RunState.read(snapshot.folder / STATE))
            done, scale = state.progress, state.loss_scale
            _restore(trainer, snapshot, self.slots)
        else:
            self._prepare(self._batches(0))
        trainer.scaler = _scaler(self._fitting)
        self._set_loss_scale(scale)
        loop = Loop(
            trainer, self.job.schedule, self._batches(done.step), lambda x: None, progress=done
        )
        if done.step < step:
            with progress(self.terminal, "replayed step", step, done.step) as advance:
                for _ in islice(loop, step - done.step):
                    advance(1)

    def return_to_best(self) -> None:
        if self.state.progress.best:
            self.trainer.return_to_best()
        else:
            self.job.objective.finish(self.trainer)

    def measure(self) -> None:
        if self.job.recipe.asks_exact_match and "exact_match" not in self.state.metrics():
            self.state.exact_match = self.answering.exact_match(self.terminal)
        if (backend := self.trainer.backend).needs_self_check:  # for the leader's summary
            backend.fallbacks.update(ChainMap(*self.trainer.team.gather(backend.fallbacks)))

    def _set_loss_scale(self, saved: tuple[float, int] | None) -> None:
        if (scaler := self.trainer.scaler) and saved:
            scaler.scale, scaler.streak = saved

    def _batches(self, done: int) -> Iterator[list[Example]]:
        """The rows of each step after the first `done`."""
        job, settings = self.job, self.job.recipe.training
        seed = settings.seed if job.recipe.data.shuffle else None
        return batches(job.train.examples, settings.batch_size, seed, done, job.objective.repeats)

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

    def _scores(self) -> dict[str, float]:
        assert self.job.val is not None
        scores = self.job.objective.validate(
            self.trainer, self.state.progress.step, self.job.val.examples
        )
        if self.job.recipe.training.best_metric == "exact_match":
            scores["exact_match"] = self.answering.exact_match(Terminal(quiet=True))
        return scores
