"""A run's folder."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.formats.files import refuse_overlap, remove, require_writable, write_json, written_aside
from entrenar_cli.recipe.loading import dump_recipe
from entrenar_cli.recipe.schema import Recipe


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self.adapter = path / "adapter"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.recipe = path / "recipe.yaml"
        self._outputs = (self.adapter, self.metrics, self.summary, self.recipe)

    def check(self, overwrite: bool, recipe_file: Path, inputs: Iterable[Path]) -> None:
        """Stop if starting a run here would fail, or destroy anything but a run that may go."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError("the output must be a folder, and this is a file", self.path)
        require_writable(self.path)
        # A run may be repeated from its own recipe.yaml, but the user's original is not ours.
        sources = [*inputs, *([] if self.metrics.exists() else [recipe_file])]
        for output in self._outputs:
            refuse_overlap(output, sources)
        if not overwrite and any(output.exists() for output in self._outputs):
            raise InputError(
                "a run is already here; choose another --output, or pass --overwrite", self.path
            )

    def begin(self, recipe: Recipe) -> None:
        """Clear away an earlier run, and nothing else."""
        for output in self._outputs:
            remove(output)
        with written_aside(self.recipe) as draft:
            draft.write_text(dump_recipe(recipe, self.path), encoding="utf-8")
        self.metrics.touch()

    def log(self, record: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def finish(self, summary: Mapping[str, Any]) -> None:
        write_json(self.summary, summary)
