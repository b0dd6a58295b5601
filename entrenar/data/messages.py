"""Warnings and log messages about a data set."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from engine.data.dataset import Dataset
from engine.data.examples import Example
from engine.events import info
from entrenar.events import SECONDS_BETWEEN_LINES
from entrenar.text import counted

LOCATIONS_SHOWN = 32


def dataset_warnings(dataset: Dataset, length: int) -> Iterator[str]:
    for warning, messages in dataset.total("warnings").items():
        yield warning.format(counted(messages, "message"))
    for source, store in zip(dataset.sources, dataset.examples.stores, strict=True):
        name, notes = Path(source.name).name, store.notes
        for verb in ("dropped", "truncated"):
            if rows := notes["counts"].get(verb):
                cut = notes["counts"].get("trained tokens cut", 0)
                loss = f", which cuts off {counted(cut, 'trained token')}" * bool(cut)
                yield f"{verb} {counted(rows, 'row')} of {name} longer than {length:,} tokens{loss}"
        if missing := notes["counts"].get("classes left out"):
            classes = f"{len(notes['labels']):,} of its {len(notes['labels']) + missing:,} classes"
            advice = f"sample: {source.limit} would draw them from all of it"
            yield f"limit: {source.limit} gives {name} only {classes}; {advice}"
        if source.system is not None and "system prompt" not in notes["used"]:
            yield f"no row of {name} takes the system prompt"


def row_counter() -> Callable[[str, int], None]:
    """Return a function that reports how many rows are tokenized, once that takes long."""
    reported_at = time.monotonic()

    def report(source: str, rows: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at >= SECONDS_BETWEEN_LINES:
            reported_at = time.monotonic()
            info(f"tokenized {rows:,} rows of {source}")

    return report


def unused_column(ours: str, theirs: str | None) -> str:
    """Return what is wrong with an entry of `columns` that took no effect."""
    if theirs is None:
        return f"no row or message has a field '{ours}' to ignore"
    return f"no row has a field '{theirs}' that its format can use as {ours}"


def locations(examples: Sequence[Example]) -> str:
    """Return the files and lines of the first few examples."""
    lines: dict[str, list[str]] = {}
    for example in examples[:LOCATIONS_SHOWN]:
        lines.setdefault(Path(example.file).name, []).append(str(example.line))
    named = [f"{name}, line{'s' * (len(x) > 1)} {', '.join(x)}" for name, x in lines.items()]
    return "; ".join(named) + ", ..." * (len(examples) > LOCATIONS_SHOWN)
