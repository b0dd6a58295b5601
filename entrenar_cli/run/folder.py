"""A run's folder. Whenever its process is killed, the next one can take it up."""

import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from filelock import FileLock, Timeout

from engine.errors import InputError
from engine.formats import ollama
from engine.formats.drafts import is_draft, remove
from engine.formats.files import (
    discard,
    naming_failures,
    read_json,
    refuse_overlap,
    require_writable_folder,
    write_text,
)
from engine.formats.peft import ADAPTER_FILES
from engine.models.saving import is_model_file
from engine.train.loop import EvalRecord, StepRecord
from engine.train.snapshots import STATE, Snapshot, Snapshots, is_snapshot_file
from entrenar_cli.recipe import yaml_text
from entrenar_cli.recipe.schema import EXPORT_TYPES
from entrenar_cli.terminal import Terminal
from entrenar_cli.yaml_entry import Entry

WEIGHTS = (".safetensors", ".gguf")
HEADER = "# Written by entrenar train. Training it again repeats the run.\n"

Inventory: TypeAlias = dict[str, int | None]  # files, with the sizes of those that hold weights


class RunFolder:
    def __init__(self, path: Path, exports: Iterable[str] = (), whole: bool = False):
        """With `whole`, the run trains every weight."""
        self.path = path
        self.adapter, self.model = path / "adapter", path / "model"
        self.result = self.model if whole else self.adapter
        self.checkpoints = Snapshots(path / "checkpoints")
        self.metrics, self.recipe = path / "metrics.jsonl", path / "recipe.yaml"
        self.summary, self.report = path / "summary.json", path / "report.html"
        self.state = path / STATE  # once the training is over
        self.last_good = path / "last-good"  # the result of a run that diverged
        self._coming = [self.result, *(x for kind in exports for x in self.export_paths(kind))]
        self._replaced = path / ".replaced"
        self._lock = FileLock(path / ".lock", timeout=0)

    @property
    def is_run(self) -> bool:
        files = self.metrics.is_file() and self.recipe.is_file()
        if files and self.recipe.read_bytes().startswith(HEADER.encode()):
            return True
        states = [self.state, *(x.folder / STATE for x in self.checkpoints.all())]
        return any({"format_version", "identity"} <= _loosely(x).keys() for x in states)

    @property
    def has_result(self) -> bool:
        return any(x.exists() for x in (self.state, self.adapter, *self._exported()))

    def inventory(self, outputs: Iterable[Path]) -> Inventory:
        files = sorted(x for output in outputs for x in (output, *output.glob("*")) if x.is_file())
        return {
            str(x.relative_to(self.path)): x.stat().st_size if x.suffix in WEIGHTS else None
            for x in files
        }

    def has(self, inventory: Inventory | None) -> bool:
        """Other files than weights may have been edited since."""
        found = self.inventory(self.path / name for name in inventory or ())
        return bool(inventory) and found == inventory

    def export_paths(self, kind: str) -> list[Path]:
        if kind in ("merged", "nf4"):
            return [self.path / ("model" if kind == "merged" else "model-nf4")]
        return [file := self.path / f"model-{kind}.gguf", ollama.path_beside(file)]

    @contextmanager
    def held(self) -> Iterator[None]:
        """For this process alone."""
        require_writable_folder(self.path)
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(self._lock)
            except Timeout:
                raise InputError("another run is writing to this folder", self.path) from None
            yield

    def check(self, inputs: Iterable[Path], may_exist: bool, reached: float = -1) -> None:
        """Stop if a run here would fail, or destroy anything but what a run wrote.

        A resumed run has `reached` a step, or infinity, and keeps what it wrote up to there.
        """
        require_writable_folder(self.path)
        if self.is_run:
            require_writable_folder(self.checkpoints.folder)
        outputs = [*self._outputs(), *self._coming, self._replaced]
        for source in inputs:
            for output in outputs:
                refuse_overlap(output, [source])
        if stranger := next(self._strangers(reached), None):
            message = "a run would replace this, which no run wrote; choose another --output"
            raise InputError(message, stranger)
        if self.recipe.exists() and not may_exist:
            message = (
                "a run is already here; pass --resume or --overwrite, or choose another --output"
            )
            raise InputError(message, self.path)

    def start(self, recipe: Mapping[str, Any], terminal: Terminal) -> None:
        """Make way for a new run. An earlier result is kept until this one has its own."""
        if self.has_result:
            remove(self._replaced)
            (self._replaced / self.checkpoints.folder.name).mkdir(parents=True)
            for output in filter(Path.exists, self._outputs()):
                kept = self._replaced / output.relative_to(self.path)
                kept.parent.mkdir(exist_ok=True)
                (shutil.copyfile if output in (self.metrics, self.recipe) else shutil.move)(
                    output, kept
                )
            for stale in sorted(self.path.glob("model*")):
                terminal.warn(f"{stale} stays, and will not match the new run")
        self._discard(self._events())
        self.rewind(None, recipe)

    def rewind(self, snapshot: Snapshot | None, recipe: Mapping[str, Any]) -> None:
        """To how it was when that checkpoint was saved, or at the start."""
        later = (x for x in self.checkpoints.all() if snapshot is None or x.step > snapshot.step)
        self._discard([*self._conclusions(), *(x.folder for x in later)])
        lines = (snapshot.folder / self.metrics.name).read_text("utf-8") if snapshot else ""
        write_text(self.metrics, lines)
        self.describe(recipe)

    def describe(self, recipe: Mapping[str, Any]) -> None:
        self.metrics.touch()
        write_text(self.recipe, HEADER + yaml_text.dump(recipe))

    def sweep(self) -> None:
        """Remove what a killed process was writing."""
        for folder in (self.path, self.checkpoints.folder):
            for draft in filter(is_draft, folder.glob(".*")):
                remove(draft)

    def settle(self, terminal: Terminal) -> None:
        if self.result.exists():
            remove(self._replaced)
        elif self._replaced.exists():
            terminal.warn(f"the run that this one was to replace is kept in {self._replaced}")

    def log(self, record: StepRecord | EvalRecord) -> None:
        if isinstance(record, StepRecord):
            fields = record._asdict()
            fields |= fields.pop("scores")
            scaling = {"loss_scale": fields.pop("loss_scale"), "skipped": record.grad_norm is None}
            fields |= scaling if record.loss_scale else {}
        else:
            # Steps log their rewards under the plain names.
            scores = record.scores.items()
            fields = {"step": record.step} | {
                "eval_" * k.startswith("reward") + k: x for k, x in scores
            }
        with naming_failures(self.metrics), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    def _discard(self, paths: Iterable[Path]) -> None:
        for path in list(paths):
            discard(path)

    def _conclusions(self) -> list[Path]:
        """What the run here writes at its end. The state, which vouches for it, is first."""
        return [
            self.state,
            self.summary,
            self.report,
            self.adapter,
            self.last_good,
            *self._exported(),
        ]

    def _events(self) -> list[Path]:
        return sorted(self.path.glob("tensorboard/events.out.tfevents.*.entrenar"))

    def _outputs(self) -> list[Path]:
        snapshots = [x.folder for x in self.checkpoints.all()]
        return [*snapshots, *self._conclusions(), *self._events(), self.metrics, self.recipe]

    def _exported(self) -> list[Path]:
        """By its recipe too, as an export may be whole before its state says so."""
        kinds = list(_loosely(self.state).get("written", ()))
        with suppress(InputError, AttributeError, LookupError, TypeError):
            recipe = Entry.read(self.recipe)
            kinds += [export["type"] for export in recipe["export"].value]
            kinds += ["merged"] * (recipe["lora"].value is False)
        return [x for kind in EXPORT_TYPES if kind in kinds for x in self.export_paths(kind)]

    def _strangers(self, reached: float) -> Iterator[Path]:
        outputs = self._outputs()
        if not self.is_run:  # but one that was killed as it began leaves an empty log
            is_empty = self.metrics.is_file() and not self.metrics.stat().st_size
            yield from (x for x in outputs if x.exists() and not (x == self.metrics and is_empty))
        yield from (path for path in self._coming if path.exists() and path not in outputs)
        if reached == math.inf:
            return
        yield from (path for path in self.adapter.glob("*") if path.name not in ADAPTER_FILES)
        others = (path for path in self.last_good.glob("*") if path.name not in ADAPTER_FILES)
        yield from (path for path in others if not is_model_file(path))
        yield from (
            path for x in self._exported() for path in x.glob("*") if not is_model_file(path)
        )
        saved = (
            path for x in self.checkpoints.all() if x.step > reached for path in x.folder.glob("*")
        )
        yield from (path for path in saved if not is_snapshot_file(path))


def _loosely(state: Path) -> dict[str, Any]:
    with suppress(InputError):
        return read_json(state)
    return {}
