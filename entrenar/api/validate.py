"""`entrenar.validate`: checking a recipe and its data, and describing them."""

import json
import math
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

import numpy as np

from engine.data.examples import Example
from engine.data.formats.row_formats import DatasetKind
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.events import Listener
from engine.graph.dtypes import HostArray
from engine.runtime.devices import check_name
from entrenar.api.arguments import require_integers
from entrenar.api.call import api_call
from entrenar.data.messages import locations
from entrenar.job.job import Job
from entrenar.recipe.loading import Overrides, RecipeSource, load_recipe
from entrenar.results import Result
from entrenar.text import counted

OPEN, CLOSE = "⟦", "⟧"
BINS, BAR_WIDTH = 10, 40


def validate(
    recipe: RecipeSource,
    *,
    overrides: Overrides = None,
    show: int = 0,
    on_event: Listener | None = None,
    progress: bool = False,
) -> Result:
    """Check a recipe and every row of its data, without loading weights.

    `show` adds the tokens of that many rows, as `examples`.
    """
    with api_call(on_event, progress):
        require_integers(0, show=show)
        loaded = load_recipe(recipe, overrides)
        with loaded.origins.blaming("device"):
            check_name(loaded.recipe.device)
        job = Job.prepare(loaded)
        job.files.require_weights()
        return _report(job, show)


def _report(job: Job, show: int) -> Result:
    data, val, shown, repeats = job.train, job.val, job.train.examples[:show], job.train.duplicates
    fields: dict[str, Any] = {
        "rows": len(data.examples),
        "tokens": data.tokens,
        "trained_tokens": data.trained_tokens,
        "dropped": data.total("counts")["dropped"],
        "truncated": data.total("counts")["truncated"],
        "duplicates": len(repeats),
        "val_rows": len(val.examples) if val else 0,
        "overlap": len(val.shared_with(data)) if val else 0,
        "lengths": _histogram(data.examples.lengths),
    }
    if show:
        name = _metadata_name(job)
        fields["examples"] = [
            {"input_ids": x.ids.tolist(), "labels": x.labels.tolist()}
            | ({name: example.metadata} if name and name != "answer" else {})
            | ({"token_type_ids": x.token_types.tolist()} if x.type_start else {})
            for example in shown
            for x in example.sequences
        ]
    parts = [part for number, row in enumerate(shown, start=1) for part in _shown(number, row, job)]
    parts += ["   tokens       rows", *_bars(fields["lengths"])]
    if len(repeats):
        parts.append(f"{counted(len(repeats), 'duplicate')}: {locations(data.distinct[repeats])}")
    share = f"{data.trained_tokens:,} of them trained ({data.trained_tokens / data.tokens:.0%}), "
    totals = f"{counted(len(data.examples), 'row')}, {data.tokens:,} tokens, "
    totals += share if data.trained_tokens else ""
    conclusion = f"The recipe is valid: {totals}in {counted(job.schedule.steps, 'step')}."
    return Result(fields, "\n".join([*parts, conclusion]))


def _histogram(lengths: HostArray) -> list[dict[str, int]]:
    """Count the lengths in at most BINS ranges, each as wide as a power of two."""
    least, most = int(lengths.min()) - 1, int(lengths.max()) - 1
    width = next(1 << bits for bits in count() if (most >> bits) - (least >> bits) < BINS)
    rows = np.bincount((lengths - 1) // width).tolist()
    bins = range(least // width, len(rows))
    return [{"from": i * width + 1, "to": (i + 1) * width, "rows": rows[i]} for i in bins]


def _bars(bins: list[dict[str, int]]) -> Iterator[str]:
    most = max(x["rows"] for x in bins)
    for x in bins:
        bar = "█" * math.ceil(BAR_WIDTH * x["rows"] / most)
        yield f"{x['from']:>5}-{x['to']:<5}{x['rows']:>9,} {bar}".rstrip()


def _metadata_name(job: Job) -> str | None:
    """Return the name of what the rows have besides tokens, if they have anything."""
    names = {DatasetKind.PROMPTS: "answer", DatasetKind.SCORED_PAIRS: "margin"}
    kind = job.recipe.task.dataset_kind
    return None if kind in (DatasetKind.EXAMPLES, DatasetKind.PAIRS) else names.get(kind, "label")


def _shown(number: int, row: Example, job: Job) -> Iterator[str]:
    sides = [", chosen", ", rejected"] if row.starts else [""]
    if job.config.sentence:
        ranked = [", anchor", ", positive", *[", negative"] * len(row.starts)]
        sides = ranked if row.metadata is None else [", text", ", text_pair"]
    for side, x in zip(sides, row.sequences, strict=False):
        about = f"{len(x)} tokens"
        if x.trained_count:
            about = f"{x.trained_count} of {about} {OPEN}trained{CLOSE}"
        if (name := _metadata_name(job)) and row.metadata is not None:
            value = row.metadata[name] if name == "answer" else row.metadata
            about += f"; {name} {json.dumps(value, ensure_ascii=False)}"
        yield f"--- {number}{side}: {about}\n{_marked(x, job.tokenizer)}"


def _marked(example: Example, tokenizer: ExampleTokenizer) -> str:
    pieces = []
    tokens = zip(example.loss_mask, example.ids.tolist(), strict=True)
    for trained, run in groupby(tokens, lambda x: x[0]):
        ids = [token for _, token in run]
        text = tokenizer.raw.decode(ids, markers=True) if tokenizer.has_tokenizer else str(ids)
        pieces.append(f"{OPEN}{text}{CLOSE}" if trained else text)
    return "".join(pieces)
