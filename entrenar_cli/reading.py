"""Data files that a flag names. For a run, they are read as its recipe read its own."""

from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from engine.data.dataset import Dataset
from engine.data.encoding import Encoder
from engine.data.rows import FIELDS, Recogniser
from engine.data.sources import Source, local_files
from engine.data.tokenising import LengthLimit
from engine.errors import InputError, suggestion
from entrenar_cli.data_notes import doubts
from entrenar_cli.progress import row_counter
from entrenar_cli.terminal import Terminal


@dataclass(frozen=True)
class Reading:
    encoder: Encoder
    columns: dict[str, str] = field(default_factory=dict)
    system: str | None = None

    @staticmethod
    def of(model: str, encoder: Encoder, columns: list[str], terminal: Terminal) -> "Reading":
        """`columns` are flags, each ours=theirs."""
        reading, recipe = Reading(encoder), Path(model, "recipe.yaml")
        if recipe.is_file() and Path(model, "metrics.jsonl").exists():
            from entrenar_cli.recipe.loading import load_recipe  # others need not import pydantic

            data = load_recipe(recipe).recipe.data
            first, *others = (data.sources("val") or data.sources("train")).values()
            own = first.model_copy(update={"columns": None, "system": None}) if others else first
            day = date.fromisoformat(data.date) if data.date else None
            reading = Reading(
                replace(encoder, train_on=data.train_on, day=day),
                data.columns if own.columns is None else own.columns,
                own.system or data.system,
            )
            if reading.system:
                terminal.say("the run's system prompt is used, where there is no other")
        return replace(reading, columns=parse_columns(columns)) if columns else reading

    def dataset(self, path: Path, terminal: Terminal) -> Dataset:
        limit = LengthLimit.of_model(self.encoder.context)
        source = Source(str(path), local_files(str(path)), self.columns, system=self.system)
        (dataset,) = Dataset.load_all([[source]], self.encoder, limit, row_counter(terminal))
        for doubt in doubts(dataset, limit.tokens):
            terminal.warn(doubt)
        return dataset

    def recogniser(self) -> Recogniser:
        return Recogniser(self.columns, system=self.system, needs_answer=False)


def parse_columns(flags: list[str]) -> dict[str, str]:
    return dict(map(_column, flags))


def _column(flag: str) -> tuple[str, str]:
    ours, _, theirs = flag.partition("=")
    if not theirs:
        raise InputError(f"--column {flag}: expected ours=theirs, as in prompt=question")
    if ours not in FIELDS:
        raise InputError(f"--column {flag}: '{ours}' is not a field; {suggestion(ours, FIELDS)}")
    return ours, theirs
