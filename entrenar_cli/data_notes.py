"""What deserves a word about a data set."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from engine.data.dataset import Dataset
from engine.data.examples import Example
from entrenar_cli.terminal import counted

PLACES_NAMED = 32


def doubts(dataset: Dataset, length: int) -> Iterator[str]:
    for doubt, messages in dataset.total("doubts").items():
        yield doubt.format(counted(messages, "message"))
    for source, store in zip(dataset.sources, dataset.examples.stores, strict=True):
        name, notes = Path(source.name).name, store.notes
        for verb in ("dropped", "truncated"):
            if rows := notes["counts"].get(verb):
                cut = notes["counts"].get("trained tokens cut", 0)
                loss = f", which cuts off {counted(cut, 'trained token')}" * bool(cut)
                yield f"{verb} {counted(rows, 'row')} of {name} longer than {length:,} tokens{loss}"
        for number in notes["not_unicode"]:
            yield f"{store.files[number]} is not UTF-8, and is read as Windows-1252"
        if source.system is not None and "system prompt" not in notes["used"]:
            yield f"no row of {name} takes the system prompt"
        if "text" in notes["shapes"] and "label" in notes["ignored"]:
            yield f"{name} is trained as text to continue; its labels need classify or regress"


def places(examples: Sequence[Example]) -> str:
    """Where the first few are from."""
    lines: dict[str, list[str]] = {}
    for example in examples[:PLACES_NAMED]:
        lines.setdefault(Path(example.file).name, []).append(str(example.line))
    named = [f"{name}, line{'s' * (len(x) > 1)} {', '.join(x)}" for name, x in lines.items()]
    return "; ".join(named) + ", ..." * (len(examples) > PLACES_NAMED)
