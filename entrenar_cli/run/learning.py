"""What every rank does in a run: loading the model, taking the steps and measuring it."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from itertools import islice
from typing import cast

from engine.data.dataset import batches
from engine.data.examples import Example
from engine.formats.weights import Weights, check_shapes, reoriented
from engine.graph import dtypes
from engine.models.loading import load_weights
from engine.ranks.team import Team
from engine.train.loop import EarlyStopping, EvalRecord, Loop, StepRecord
from engine.train.scaler import LossScaler
from engine.train.snapshots import Snapshot
from engine.train.trainer import Trainer
from entrenar_cli.fitting import Fitting
from entrenar_cli.progress import progress
from entrenar_cli.run.answers import Answering
from entrenar_cli.run.state import RunState
from entrenar_cli.terminal import Terminal


def load_trainer(
    fitting: Fitting, snapshot: Snapshot | None, team: Team, terminal: Terminal
) -> Trainer:
    """Only the leader reads the snapshot."""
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
    trainer = Trainer(fitting.planner, fitting.plan, scaler, job.recipe.training.seed, team)
    with team.one_per_machine_first():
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
        job.objective.memory = team.told(lambda: snapshot.memory)
    else:
        trainer.load(first_values())
    trainer.remember_start(first_values)
    return trainer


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
        self.state = state = team.told(lambda: cast(RunState, state))
        self.trainer = trainer = load_trainer(fitting, snapshot, team, terminal)
        if trainer.scaler and state.loss_scale:
            trainer.scaler.scale, trainer.scaler.streak = state.loss_scale
        self.answering = Answering(self.job, fitting.model, fitting.backend, trainer.arena, team)
        team.meet()  # so that no run is replaced by one that a rank cannot load

    def follow(self, after_step: Callable[[], None]) -> None:
        """A follower's whole part. What the leader saves, it asks for."""
        for record in self.loop(log=lambda record: None):
            if isinstance(record, StepRecord):
                after_step()
        self.return_to_best()
        self.measure()

    def loop(self, log: Callable[[StepRecord | EvalRecord], None]) -> Loop:
        job, settings, done = self.job, self.job.recipe.training, self.state.progress
        seed = settings.seed if job.recipe.data.shuffle else None
        if not done.step:
            self._prepare(batches(job.train.examples, settings.batch_size, seed))
        return Loop(
            self.trainer,
            job.schedule,
            batches(
                job.train.examples, settings.batch_size, seed, done.step, job.objective.repeats
            ),
            log,
            self._scores if job.val else None,
            settings.eval_every,
            EarlyStopping(settings.patience, job.recipe.best_metric) if settings.patience else None,
            done,
        )

    def return_to_best(self) -> None:
        if self.state.progress.best:
            self.trainer.return_to_best()

    def measure(self) -> None:
        if self.job.recipe.asks_exact_match and "exact_match" not in self.state.metrics():
            self.state.exact_match = self.answering.exact_match(self.terminal)
        if (backend := self.trainer.backend).needs_self_check:  # for the leader's summary
            backend.fallbacks.update(ChainMap(*self.trainer.team.gather(backend.fallbacks)))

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
