"""A run from its first step to its verdict. Each stage leaves out what an earlier process did."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from engine.backends.protocol import Backend
from engine.errors import ShortfallError
from engine.formats.files import Replacements, write_json
from engine.signals import uninterrupted
from entrenar_cli.gates import Gate, all_passed, conclude
from entrenar_cli.job import Job
from entrenar_cli.recipe.loading import flattened
from entrenar_cli.recipe.schema import Export
from entrenar_cli.recipe.task import VALIDATION_METRICS
from entrenar_cli.run.answers import Answering
from entrenar_cli.run.folder import RunFolder
from entrenar_cli.run.inventory import inventory, is_intact, kept_in_repair
from entrenar_cli.run.report import write_report
from entrenar_cli.run.state import RESULT, RunState
from entrenar_cli.run.trackers import Trackers
from entrenar_cli.run.training import Training
from entrenar_cli.stopping import OUT_OF_TIME, deadline, status_of
from entrenar_cli.terminal import Terminal, as_json, counted

TRACKER_SECONDS = {"completed": 60, "failed": 60}  # to wait for them at the end
HURRIED_SECONDS = 4  # the same, once told to stop


@dataclass
class Run:
    job: Job
    backend: Backend
    folder: RunFolder
    state: RunState
    terminal: Terminal
    training: Training | None  # None: it is over
    _texts: list[str] = field(default_factory=list)
    _gates: dict[str, Gate] = field(default_factory=dict)

    def finish(self, until: float | None) -> None:
        state = self.state
        with self._recorded() as trackers, deadline(until) as enforce:
            if self.training:
                self._train(trackers, enforce)
            self._measure()
            self._export()
        text = "\n".join([self._describe(), *self._texts])
        conclude(state.summary("completed", self._gates), text, self._gates, self.terminal)

    def _train(self, trackers: Trackers, enforce_deadline: Callable[[], None]) -> None:
        def after_step() -> None:
            trackers.poll()
            enforce_deadline()  # only from here on, so that every attempt gets somewhere

        assert self.training is not None
        self.training.run(after_step)
        state, result = self.state, inventory(self.folder.result.parent, [self.folder.result])
        if state.written.get(RESULT) != result:  # or it was only repaired
            state.exports = {}
        state.written[RESULT] = result
        state.write(self.folder.state)
        self.training = None

    def _measure(self) -> None:
        """For a finished run whose recipe asks for more now."""
        job, backend = self.job, self.backend
        if job.recipe.asks_exact_match and "exact_match" not in self.state.metrics():
            dtype = backend.precision(job.recipe.precision.compute, job.config.overflows_fp16)
            model = job.open_result(self.folder.result).load(backend, dtype)
            self.state.exact_match = Answering(job, model, backend, None).exact_match(self.terminal)
            self.state.write(self.folder.state)

    def _export(self) -> None:
        """Judge the gates and write the exports, none of which takes its name unless all pass."""
        state, folder, recipe = self.state, self.folder, self.job.recipe
        state.exports = {
            kind: fields
            for kind, fields in state.exports.items()
            if is_intact(folder.path, state.written.get(kind))
        }
        drafted: dict[str, dict[str, Any]] = {}
        texts, self._gates = [], state.gates(recipe, drafted)
        redone = (x for kind, x in state.written.items() if kind not in (RESULT, *state.exports))
        kept = {file for files in redone for file in kept_in_repair(folder.path, files)}
        with Replacements(keeps=kept.__contains__) as drafts:
            for export in recipe.export:
                if export.type not in state.exports and all_passed(self._gates):
                    drafted[export.type], text = self._draft(export, drafts)
                    texts.append(text)
                    self._gates = state.gates(recipe, drafted)
            if not all_passed(self._gates):
                drafts.cancel()
                self._texts = ["Nothing was exported."] * bool(recipe.export and not state.exports)
                return
        folder.promote()
        for kind in drafted:
            state.written[kind] = inventory(folder.path, folder.export_paths(kind))
        state.exports, self._texts = state.exports | drafted, texts
        state.write(folder.state)

    def _draft(self, export: Export, drafts: Replacements) -> tuple[dict[str, Any], str]:
        from entrenar_cli.run import exports  # other runs need not import gguf

        gc.unfreeze()
        gc.collect()  # the model that was trained
        return exports.write(export, self.job, self.folder, drafts, self.backend, self.terminal)

    @contextmanager
    def _recorded(self) -> Iterator[Trackers]:
        """However it ends, the summary, the report and the trackers say so."""
        state, folder = self.state, self.folder
        run = {"id": state.id, "folder": str(folder.path), "step": state.progress.step}
        run["settings"] = flattened(state.identity.recipe)
        trackers = Trackers(self.job.recipe.log, folder.metrics, run, self.terminal)
        try:
            yield trackers
        except KeyboardInterrupt as interruption:
            code = status_of(interruption)
            status = "out_of_time" if code == OUT_OF_TIME else "interrupted"
            with suppress(KeyboardInterrupt):
                self._record(status, trackers)
            raise ShortfallError(self._stopped(code), code, state.summary(status, {})) from None
        except Exception:
            with suppress(OSError):  # the first error is the one to tell
                self._record("failed", trackers)
            raise
        self._record("completed", trackers)

    def _record(self, status: str, trackers: Trackers) -> None:
        summary = self.state.summary(status, self._gates)
        try:
            with uninterrupted():
                write_json(self.folder.summary, as_json(summary))
                write_report(self.folder, self.state, summary, self._gates)
                if status == "completed" and all_passed(self._gates):
                    self.folder.remove_replaced(self.state.written.keys() - {RESULT})
                self.folder.warn_of_replaced(self.terminal)
        finally:
            trackers.close(as_json(summary), TRACKER_SECONDS.get(status, HURRIED_SECONDS))

    def _stopped(self, code: int) -> str:
        cause = "training.max_time ran out" if code == OUT_OF_TIME else "interrupted"
        if not (step := self.state.progress.step):
            return f"{cause} before the first step was complete"
        return f"{cause}; step {step:,} is saved, and --resume goes on from there"

    def _describe(self) -> str:
        metrics, best, result = self.state.metrics(), self.state.progress.best, self.folder.result
        skipped = f" ({count:,} skipped)" if (count := metrics["skipped_steps"]) else ""
        names = (name for name in ("loss", *VALIDATION_METRICS) if name in metrics)
        scores = ", ".join(f"{name} {metrics[name]:z.4f}" for name in names)
        kept = f" of step {best.step:,}" if best else ""
        place = f"The {result.name}{kept} is in {os.path.relpath(result)}"
        return f"Trained for {counted(metrics['steps'], 'step')}{skipped}: {scores}. {place}"
