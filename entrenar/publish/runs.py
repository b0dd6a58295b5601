"""The run that a result belongs to, which decides whether it may be published, and its scores."""

from pathlib import Path
from typing import Any, NamedTuple, Self

from engine.errors import InputError
from engine.formats.files import read_json
from engine.formats.huggingface import CANDIDATE
from entrenar.recipe.loading import from_document
from entrenar.recipe.schema import Recipe
from entrenar.run.folder import RunFolder
from entrenar.run.inventory import Inventory, is_intact
from entrenar.run.state import RunState

UNFINISHED = ("checkpoints", "last-good", CANDIDATE)  # folders of weights that no gate has passed


class FinishedRun(NamedTuple):
    """A run whose training is over, with its summary and, if it was kept, its state."""

    folder: RunFolder
    summary: dict[str, Any]
    state: RunState | None

    @classmethod
    def around(cls, path: Path) -> Self | None:
        """Return the run that a path is, or lies in. An unfinished one is refused."""
        nearby = (x for x in (path, *path.parents[:3]) if x.is_dir())
        folders = (RunFolder(x) for x in nearby if x.parent.name != "checkpoints")
        if not (folder := next((x for x in folders if x.is_run or _summary(x)), None)):
            return None
        if (summary := _summary(folder)).get("status") != "completed":
            advice = "`entrenar train --resume` continues it"
            raise InputError(f"this run has not completed; {advice}", folder.path)
        state = RunState.read(folder.state) if folder.state.exists() else None
        return cls(folder, summary, state)

    @property
    def failed_gates(self) -> list[str]:
        return [name for name, gate in self.summary["gates"].items() if not gate["passed"]]

    @property
    def result(self) -> Path:
        return self.folder.adapter if self.folder.adapter.exists() else self.folder.model

    @property
    def recipe(self) -> Recipe | None:
        return from_document(self.state.identity.recipe) if self.state else None

    def require_sound(self, path: Path) -> None:
        """Refuse a checkpoint, and a result or an export whose files have changed."""
        top = path.relative_to(self.folder.path).parts[0]
        if top in UNFINISHED:
            advice = "name the run, or merge these weights into a folder outside it"
            raise InputError(f"this is not the run's result; {advice}", path)
        for written in self._inventories(path):
            if not is_intact(self.folder.path, written):
                advice = "`entrenar train --resume` restores it"
                raise InputError(f"it has changed since the run wrote it; {advice}", path)

    def scores(self, path: Path) -> dict[str, float]:
        """Return the validation metrics of the result or its merged model, or an export's own."""
        names = self.recipe.validation_metrics if self.recipe else self.summary.get("baseline", ())
        is_exact = path == self.result or (path == self.folder.model and self._inventories(path))
        exports = self.summary["exports"].items()
        own = [
            x.get("metrics", {}) for kind, x in exports if path in self.folder.export_paths(kind)
        ]
        scores = self.summary if is_exact else [*own, {}][0]
        return {x: scores[x] for x in names if isinstance(scores.get(x), int | float)}

    def _inventories(self, path: Path) -> list[Inventory]:
        name = path.relative_to(self.folder.path).parts[0]
        written = self.state.written.values() if self.state else ()
        return [files for files in written if any(Path(x).parts[0] == name for x in files)]


def _summary(folder: RunFolder) -> dict[str, Any]:
    """Return a run's summary.json, or nothing if there is none or it is another program's."""
    try:
        summary = read_json(folder.summary)
    except InputError:
        return {}
    return summary if summary.keys() >= {"status", "gates", "exports"} else {}
