"""A run's folder."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from engine.errors import InputError
from engine.formats import ollama
from engine.formats.files import (
    refuse_overlap,
    remove,
    require_writable_folder,
    written_aside,
)
from engine.formats.peft import ADAPTER_FILES
from engine.models.saving import is_model_file
from engine.train.loop import EvalRecord, StepRecord
from entrenar_cli.recipe.loading import dump_recipe
from entrenar_cli.recipe.schema import EXPORT_TYPES, Recipe
from entrenar_cli.terminal import Terminal
from entrenar_cli.yaml_entry import Entry

HEADER = "# Written by entrenar train. Training it again repeats the run.\n"


class RunFolder:
    def __init__(
        self, path: Path, overwrite: bool, exports: Iterable[str] = (), whole: bool = False
    ):
        """With `whole`, the run trains every weight."""
        self.path, self.overwrite = path, overwrite
        self.adapter, self.model = path / "adapter", path / "model"
        self.result = self.model if whole else self.adapter
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.recipe = path / "recipe.yaml"
        self.last_good = path / "last-good"  # the result of a run that diverged
        self._coming = [self.result, *(x for kind in exports for x in self.export_paths(kind))]
        self._replaced = path / ".replaced"

    def export_paths(self, kind: str) -> list[Path]:
        if kind in ("merged", "nf4"):
            return [self.path / ("model" if kind == "merged" else "model-nf4")]
        return [file := self.path / f"model-{kind}.gguf", ollama.path_beside(file)]

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Stop if starting a run here would fail, or destroy anything but a run that may go."""
        require_writable_folder(self.path)
        for source in inputs:
            for output in (*self._outputs(), *self._coming, self._replaced):
                refuse_overlap(output, [source])
        if stranger := next(self._strangers(), None):
            message = "a run would replace this, which no run wrote; choose another --output"
            raise InputError(message, stranger)
        if self.recipe.exists() and not self.overwrite:
            message = "a run is already here; choose another --output, or pass --overwrite"
            raise InputError(message, self.path)

    @contextmanager
    def claimed(self, recipe: Recipe, terminal: Terminal) -> Iterator[None]:
        """Hold the folder for one run. An earlier one is kept until this one has a result."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / ".lock", timeout=0))
            except Timeout:
                raise InputError("another run is writing to this folder", self.path) from None
            self.check()
            self._clear(terminal)
            stack.callback(self._settle, terminal)
            with written_aside(self.recipe) as draft:
                draft.write_text(HEADER + dump_recipe(recipe, self.path), encoding="utf-8")
            self.metrics.touch()
            yield

    def log(self, record: StepRecord | EvalRecord) -> None:
        fields = record._asdict()
        if isinstance(record, StepRecord):
            scaling = {"loss_scale": fields.pop("loss_scale"), "skipped": record.grad_norm is None}
            fields |= scaling if record.loss_scale else {}
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    def _outputs(self) -> list[Path]:
        """What the run that is here has written."""
        return [
            self.adapter,
            self.last_good,
            *self._exported(),
            self.summary,
            self.metrics,
            self.recipe,
        ]

    def _exported(self) -> list[Path]:
        """By its recipe, as an export may be whole before its summary says so."""
        with suppress(InputError, AttributeError, LookupError, TypeError):
            recipe = Entry.read(self.recipe)
            asked = [export["type"] for export in recipe["export"].value]
            asked += ["merged"] * (recipe["lora"].value is False)
            return [x for kind in EXPORT_TYPES if kind in asked for x in self.export_paths(kind)]
        return []

    def _strangers(self) -> Iterator[Path]:
        is_run = self.metrics.is_file() and self.recipe.is_file()
        if not is_run or not self.recipe.read_bytes().startswith(HEADER.encode()):
            yield from (output for output in self._outputs() if output.exists())
        yield from (path for path in self.adapter.glob("*") if path.name not in ADAPTER_FILES)
        others = (path for path in self.last_good.glob("*") if path.name not in ADAPTER_FILES)
        yield from (path for path in others if not is_model_file(path))
        exported, outputs = self._exported(), self._outputs()
        yield from (path for path in self._coming if path.exists() and path not in outputs)
        yield from (path for x in exported for path in x.glob("*") if not is_model_file(path))

    def _clear(self, terminal: Terminal) -> None:
        outputs = self._outputs()
        if any(path.exists() for path in (self.adapter, self.model) if path in outputs):
            remove(self._replaced)
            self._replaced.mkdir()
            for output in filter(Path.exists, outputs):
                output.rename(self._replaced / output.name)
            for stale in sorted(self.path.glob("model*")):
                terminal.warn(f"{stale} stays, and will not match the new run")
        for output in outputs:
            remove(output)

    def _settle(self, terminal: Terminal) -> None:
        if self.result.exists():
            remove(self._replaced)
        elif self._replaced.exists():
            terminal.warn(f"the run that this one was to replace is kept in {self._replaced}")
