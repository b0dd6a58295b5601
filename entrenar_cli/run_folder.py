"""A run's folder."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from engine.errors import InputError
from engine.formats.files import refuse_overlap, remove, require_writable_folder, written_aside
from engine.formats.peft import ADAPTER_FILES
from engine.train.loop import EvalRecord, StepRecord
from entrenar_cli.recipe.loading import dump_recipe
from entrenar_cli.recipe.schema import Recipe
from entrenar_cli.terminal import Terminal

HEADER = "# Written by entrenar train. Training it again repeats the run.\n"


class RunFolder:
    def __init__(self, path: Path, overwrite: bool):
        self.path, self.overwrite = path, overwrite
        self.adapter = path / "adapter"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.recipe = path / "recipe.yaml"
        self.last_good = path / "last-good"  # the adapter of a run that diverged
        self._outputs = (self.adapter, self.last_good, self.summary, self.metrics, self.recipe)
        self._replaced = path / ".replaced"

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Stop if starting a run here would fail, or destroy anything but a run that may go."""
        require_writable_folder(self.path)
        for source in inputs:
            for output in (*self._outputs, self._replaced):
                refuse_overlap(output, [source])
        if stranger := next(self._strangers(), None):
            message = "a run would replace this, which no run wrote; choose another --output"
            raise InputError(message, stranger)
        if self.recipe.exists() and not self.overwrite:
            message = "a run is already here; choose another --output, or pass --overwrite"
            raise InputError(message, self.path)

    @contextmanager
    def claimed(self, recipe: Recipe, terminal: Terminal) -> Iterator[None]:
        """Hold the folder for one run. An earlier one is kept until this one has an adapter."""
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

    def _strangers(self) -> Iterator[Path]:
        is_run = self.metrics.is_file() and self.recipe.is_file()
        if not is_run or not self.recipe.read_bytes().startswith(HEADER.encode()):
            yield from (output for output in self._outputs if output.exists())
        for folder in (self.adapter, self.last_good):
            yield from (path for path in folder.glob("*") if path.name not in ADAPTER_FILES)

    def _clear(self, terminal: Terminal) -> None:
        if self.adapter.exists():
            remove(self._replaced)
            self._replaced.mkdir()
            for output in filter(Path.exists, self._outputs):
                output.rename(self._replaced / output.name)
            if (self.path / "model").exists():
                terminal.warn(f"{self.path / 'model'} stays, and will not match the new adapter")
        for output in self._outputs:
            remove(output)

    def _settle(self, terminal: Terminal) -> None:
        if self.adapter.exists():
            remove(self._replaced)
        elif self._replaced.exists():
            terminal.warn(f"the run that this one was to replace is kept in {self._replaced}")
