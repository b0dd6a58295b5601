"""entrenar validate."""

from itertools import groupby
from typing import Any

from engine.data.encoding import Encoder
from engine.data.examples import Example
from engine.runtime.devices import check_name
from entrenar_cli.job import Job
from entrenar_cli.recipe.loading import LoadedRecipe
from entrenar_cli.terminal import Terminal, counted

OPEN, CLOSE = "⟦", "⟧"


def run(loaded: LoadedRecipe, show: int, terminal: Terminal) -> None:
    with loaded.origins.blaming("device"):
        check_name(loaded.recipe.device)
    job = Job.prepare(loaded, terminal)
    job.warn_of_wrong_weights(terminal)
    data, shown = job.train, job.train.examples[:show]
    fields: dict[str, Any] = {
        "rows": len(data.examples),
        "tokens": data.tokens,
        "trained_tokens": data.trained_tokens,
        "dropped": data.dropped,
    }
    if show:
        fields["examples"] = [
            {"input_ids": x.ids.tolist(), "labels": x.labels.tolist()} for x in shown
        ]
    parts = [
        f"--- {number}: {example.trained_count} of {len(example)} tokens {OPEN}trained{CLOSE}\n"
        + _marked(example, job.encoder)
        for number, example in enumerate(shown, start=1)
    ]
    verdict = (
        f"The recipe is valid: {counted(len(data.examples), 'row')}, {data.tokens:,} tokens, "
        f"{data.trained_tokens:,} of them trained, in {counted(job.schedule.steps, 'step')}."
    )
    terminal.result(fields, "\n".join([*parts, verdict]))


def _marked(example: Example, encoder: Encoder) -> str:
    pieces = []
    for trained, run in groupby(
        zip(example.trained, example.ids.tolist(), strict=True), lambda x: x[0]
    ):
        ids = [token for _, token in run]
        text = encoder.tokenizer.decode(ids, markers=True) if encoder.has_tokenizer else str(ids)
        pieces.append(f"{OPEN}{text}{CLOSE}" if trained else text)
    return "".join(pieces)
