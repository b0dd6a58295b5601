"""A run's folder. Whenever its process is killed, the next one can take it up.

What a run replaces is kept until the run has succeeded: exports and `model/` under their usual
names, and the rest in a `.replaced` folder.
"""

import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from engine.errors import InputError
from engine.events import EvalEvent, StepEvent, warn
from engine.formats import files, ollama
from engine.formats.huggingface import CANDIDATE, STALE_MODEL
from engine.formats.peft import ADAPTER_FILES
from engine.formats.staging import remove, remove_abandoned
from engine.host.interrupts import uninterrupted
from engine.models.saving import is_model_file
from engine.train.checkpoints import STATE, Checkpoint, Checkpoints, is_checkpoint_file
from entrenar.data.in_memory import DIGEST, ROWS_FOLDER
from entrenar.recipe import yaml_text
from entrenar.recipe.loading import LoadedRecipe
from entrenar.recipe.schema import EXPORT_TYPES
from entrenar.recipe.yaml_entry import Entry

HEADER = "# Written by entrenar train. Training it again repeats the run.\n"
OF_STEPS_TOO = re.compile(r"reward(_accuracy|_margin|s/.*)?", re.S)
UNREADABLE = (InputError, AttributeError, LookupError, TypeError)  # of a damaged recipe.yaml


class RunFolder:
    """The files of a run. As a context manager, it releases its lock at the end."""

    def __init__(self, path: Path, exports: Iterable[str] = (), is_full: bool = False):
        """Name a run's files. With `is_full`, it is a full fine-tune."""
        self.path, self.is_full = path, is_full
        self.adapter, self.model = path / "adapter", path / "model"
        self.labelled_base = path / "adapter-base"  # for a classifier's adapter to name
        self.candidate = path / CANDIDATE / self.model.name
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics, self.recipe = path / "metrics.jsonl", path / "recipe.yaml"
        self.summary, self.report = path / "summary.json", path / "report.html"
        self.markdown_summary = path / "summary.md"
        self.state = path / STATE  # once the training is over
        self.last_good = path / "last-good"  # the result of a run that diverged
        self._coming = [self.model if is_full else self.adapter, *self._paths(exports)]
        self._stale_model = path / STALE_MODEL
        self._lock = FileLock(path / ".lock", timeout=0)

    @classmethod
    def of(cls, loaded: LoadedRecipe) -> Self:
        """Return the folder that a recipe trains into, and set its `output` if that is absent."""
        recipe, file = loaded.recipe, loaded.origins.file
        recipe.output = recipe.output or str(Path("runs", file.stem if file else "run").resolve())
        return cls(Path(recipe.output), [x.type for x in recipe.export], not recipe.lora)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release(force=True)

    @property
    def is_locked(self) -> bool:
        return self._lock.is_locked

    @property
    def result(self) -> Path:
        """The folder of what the run trains. A whole model is a candidate until it is promoted."""
        if not self.is_full:
            return self.adapter
        is_own = self.model.exists() and not self._stale_model.exists()
        return self.model if is_own and not self.candidate.exists() else self.candidate

    @property
    def is_run(self) -> bool:
        has_both = self.metrics.is_file() and self.recipe.is_file()
        if has_both and self.recipe.read_bytes().startswith(HEADER.encode()):
            return True
        states = [self.state, *(x.folder / STATE for x in self.checkpoints.all())]
        return any({"format_version", "identity"} <= _read_if_valid(x).keys() for x in states)

    @property
    def has_weights(self) -> bool:
        """Whether the run that is here has saved any, whole or damaged."""
        own = self._paths(self._export_types() - self._replaced_export_types())
        return any(x.exists() for x in (*self._saved(), *own))

    def is_result(self, kind: str) -> bool:
        """Whether this type of export is the result itself, so that nothing more is written."""
        return self.is_full and kind == "merged"

    def export_paths(self, kind: str) -> list[Path]:
        if kind in ("merged", "nf4"):
            return [self.path / ("model" if kind == "merged" else "model-nf4")]
        return [file := self.path / f"model-{kind}.gguf", ollama.path_beside(file)]

    def lock(self) -> None:
        """Make the folder, and keep other runs out of it."""
        files.require_writable_folder(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InputError("another run is writing to this folder", self.path) from None

    def check(self, inputs: Iterable[Path], may_exist: bool, reached: float = -1) -> None:
        """Stop if a run here would fail, or destroy anything but what a run wrote.

        A resumed run has `reached` a step, or infinity, and keeps what it wrote up to there.
        """
        files.require_writable_folder(self.path)
        if self.is_run:
            files.require_writable_folder(self.checkpoints.folder)
        outputs = [*self._outputs(), *self._coming, *self._replaced()]
        for source in inputs:
            for output in outputs:
                files.refuse_overlap(output, [source])
        if foreign_file := next(self._foreign_files(reached), None):
            message = "a run would replace this, which no run wrote; choose another ‹output›"
            raise InputError(message, foreign_file)
        if self.recipe.exists() and not may_exist:
            advice = "pass ‹resume› or ‹overwrite›, or choose another ‹output›"
            raise InputError(f"a run is already here; {advice}", self.path)

    @uninterrupted()
    def start(
        self, checkpoint: Checkpoint | None, recipe: Mapping[str, Any], rows: Mapping[Path, Path]
    ) -> None:
        """Make way for a new run, or go back to a checkpoint, whose result stays for now."""
        if checkpoint is None:
            if self.has_weights:
                self._set_aside([*self._saved(), *self._reports()], [self.metrics, self.recipe])
            remove(self._stale_model)
            if self.is_run and self.model.exists():
                self._stale_model.touch()
        elif damaged := [x.folder for x in self.checkpoints.all() if x.step > checkpoint.step]:
            self._set_aside(damaged)
        summaries = self.summary, self.markdown_summary, self.report
        for report in summaries if checkpoint else self._reports():
            files.discard(report)
        lines = (checkpoint.folder / self.metrics.name).read_text("utf-8") if checkpoint else ""
        files.write_text(self.metrics, lines)
        self.write_recipe(recipe, rows)

    def write_recipe(self, recipe: Mapping[str, Any], rows: Mapping[Path, Path]) -> None:
        """Write recipe.yaml, and copy the `rows` that were given in memory to where it says."""
        self.metrics.touch()
        files.write_text(self.recipe, HEADER + yaml_text.dump(recipe))
        for source, place in rows.items():
            with files.atomic_write(self.path / place) as staged:
                shutil.copyfile(source, staged)

    def sweep(self) -> None:
        """Remove what a killed process was writing."""
        for folder in (self.path, self.checkpoints.folder, self.candidate, *self._outputs()):
            remove_abandoned(folder)

    @uninterrupted()
    def promote(self) -> None:
        """Move a whole model that has passed its gates to the name that ships."""
        if self.result == self.candidate:
            if self.model.exists():
                self._set_aside([self.model])
            remove(self._stale_model)
            self.candidate.rename(self.model)
            files.discard(self.candidate.parent)

    def remove_replaced(self, written: Iterable[str]) -> None:
        """Remove what a run has replaced, once it has succeeded and `written` these exports."""
        own = [self.result, *self._paths(written)]
        outdated = (x for x in self._paths(self._replaced_export_types()) if x not in own)
        for path in (*outdated, self.last_good, *self._replaced()):
            files.discard(path)
        recipe = self.recipe.read_text("utf-8")
        for rows in files.contents(self.path / ROWS_FOLDER):
            if DIGEST.fullmatch(rows.name) and rows.name not in recipe:
                files.discard(rows)
        if self.model in own or not self.model.exists():
            remove(self._stale_model)

    def warn_of_replaced(self) -> None:
        if kept := ", ".join(map(str, self._replaced())):
            warn(f"what this run is to replace is kept in {kept}")

    def log(self, record: StepEvent | EvalEvent) -> None:
        if isinstance(record, StepEvent):
            fields = asdict(record)
            fields |= fields.pop("scores")
            scaling = {"loss_scale": fields.pop("loss_scale"), "skipped": record.grad_norm is None}
            fields |= scaling if record.loss_scale else {}
        else:
            scores = {logged_name(name): x for name, x in record.scores.items()}
            fields = {"step": record.step, **scores}
        with files.naming_failures(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    def _set_aside(self, paths: Iterable[Path], copies: Iterable[Path] = ()) -> None:
        """Move some paths, and copy others, to a new `.replaced` folder."""
        names = (".replaced" + f"-{number}" * (number > 1) for number in count(1))
        aside = next(self.path / name for name in names if not (self.path / name).exists())
        aside.mkdir()
        for path in filter(Path.exists, copies):
            shutil.copyfile(path, aside / path.name)
        for path in filter(Path.exists, paths):
            (kept := aside / path.relative_to(self.path)).parent.mkdir(exist_ok=True)
            shutil.move(path, kept)

    def _replaced(self) -> list[Path]:
        return sorted([*self.path.glob(".replaced"), *self.path.glob(".replaced-[0-9]*")])

    def _saved(self) -> list[Path]:
        """Return the paths of saved weights. The state, which describes the others, is first."""
        checkpoints = (x.folder for x in self.checkpoints.all())
        results = self.adapter, self.labelled_base, self.candidate.parent, self.last_good
        return [self.state, *results, *checkpoints]

    def _reports(self) -> list[Path]:
        events = self.path.glob("tensorboard/events.out.tfevents.*.entrenar")
        return [self.summary, self.markdown_summary, self.report, *sorted(events)]

    def _outputs(self) -> list[Path]:
        return [*self._saved(), *self._reports(), *self._exported(), self.metrics, self.recipe]

    def _paths(self, kinds: Iterable[str]) -> list[Path]:
        return [path for kind in sorted(kinds) for path in self.export_paths(kind)]

    def _exported(self) -> list[Path]:
        return self._paths(self._export_types() | self._replaced_export_types())

    def _export_types(self) -> set[str]:
        """Return the export types in the run's recipe and its state, which may lag behind them.

        The model of a full fine-tune counts as a merged one.
        """
        kinds: list[object] = []
        with suppress(TypeError):
            kinds += _read_if_valid(self.state).get("written", ())
        with suppress(*UNREADABLE):
            kinds += [export["type"] for export in Entry.read(self.recipe)["export"].value]
        with suppress(*UNREADABLE):
            kinds += ["merged"] * (Entry.read(self.recipe)["lora"].value is False)
        return {kind for kind in EXPORT_TYPES if kind in kinds}

    def _replaced_export_types(self) -> set[str]:
        """Return the types of the exports that earlier runs have left here."""
        return {kind for run in self._replaced() for kind in RunFolder(run)._export_types()}

    def _foreign_files(self, reached: float) -> Iterator[Path]:
        outputs = self._outputs()
        if not self.is_run:  # but one that was killed as it began leaves an empty log
            is_empty = self.metrics.is_file() and not self.metrics.stat().st_size
            yield from (x for x in outputs if x.exists() and not (x == self.metrics and is_empty))
        yield from (path for path in self._coming if path.exists() and path not in outputs)
        replaced = self._paths(self._replaced_export_types())
        if reached < math.inf:
            replaced = [self.adapter, self.candidate, *self._exported()]
        for path in (x for folder in (self.last_good, *replaced) for x in files.contents(folder)):
            if path.name not in ADAPTER_FILES and not is_model_file(path):
                yield path
        yield from (x for x in files.contents(self.candidate.parent) if x != self.candidate)
        for later in (x.folder for x in self.checkpoints.all() if x.step > reached):
            yield from (x for x in files.contents(later) if not is_checkpoint_file(x))


def logged_name(metric: str) -> str:
    """Return a validation metric's name in metrics.jsonl, where steps log their rewards too."""
    return f"eval_{metric}" if OF_STEPS_TOO.fullmatch(metric) else metric


def _read_if_valid(state: Path) -> dict[str, Any]:
    with suppress(InputError):
        return files.read_json(state)
    return {}
