"""Loading the data sets that a recipe's `data` section names."""

from collections.abc import Sequence
from itertools import combinations

from engine.data.dataset import Dataset
from engine.data.formats.prompt_template import template_fields
from engine.data.formats.row_formats import DatasetKind
from engine.data.slices import parse_split
from engine.data.source_reader import LengthLimit
from engine.data.sources import Sample, Source, hub_files, local_files
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.errors import InputError
from engine.events import info, warn
from engine.formats.hub_data import HubData
from entrenar.data.messages import dataset_warnings, locations, row_counter, unused_column
from entrenar.recipe import schema
from entrenar.recipe.origins import Origins
from entrenar.text import counted

FILES_NAMED = 8  # of a source on the Hub
NOUNS = {"train": "training", "val": "validation", "test": "test"}


def load_data(
    recipe: schema.Recipe, tokenizer: ExampleTokenizer, origins: Origins
) -> dict[str, Dataset]:
    """Return the data sets that the recipe has, by their roles."""
    data, kind = recipe.data, recipe.task.dataset_kind
    if data.max_length > tokenizer.max_length and "max_length" in data.model_fields_set:
        problem = f"is more than the model's context of {tokenizer.max_length:,} tokens"
        hint = "with RoPE scaling, raise max_position_embeddings in its config.json"
        raise origins.error("data.max_length", f"data.max_length {problem}; {hint}")
    usual = tokenizer.sentence and tokenizer.sentence.max_seq_length
    if usual and "max_length" not in data.model_fields_set:
        data.max_length = min(data.max_length, usual)
    data.max_length = length = min(data.max_length, tokenizer.max_length)
    if kind is DatasetKind.PROMPTS:  # which need room for an answer
        length = min(length, tokenizer.max_length - 1)
    advice = "see data.max_length and data.overlong"
    limit = LengthLimit(length, data.overlong, advice, length, data.drop_fully_masked)
    roles = [role for role in schema.ROLES if data.sources(role)]
    groups = list(map(data.sources, roles))
    sources = [[_source(section, recipe) for section in group.values()] for group in groups]
    with origins.blaming("data.train"):
        datasets = Dataset.load_all(sources, tokenizer, limit, row_counter())
    _require_effect(data, groups, datasets, origins)
    found = dict(zip(roles, datasets, strict=True))
    if isinstance(data.val, int | float):
        with origins.blaming("data.val"):
            found["train"], found["val"] = _split(found["train"], data.val, data)
    found = {role: found[role] for role in schema.ROLES if role in found}
    for role, dataset in found.items():
        info(f"{role:<6} {_summary(dataset)}")
    for dataset in datasets:
        warn(*dataset_warnings(dataset, length))
    for (role, dataset), (later, held_out) in combinations(found.items(), 2):
        if len(shared := held_out.shared_with(dataset)):
            rows = counted(len(held_out.distinct), f"{NOUNS[later]} row")
            places = locations(held_out.distinct[shared])
            warn(f"{len(shared):,} of the {rows} are in the {NOUNS[role]} data too: {places}")
    return found


def _split(train: Dataset, size: float, data: schema.Data) -> tuple[Dataset, Dataset]:
    """Hold out a fraction of the rows, or a number of them."""
    if size >= (rows := len(train.distinct)) and size > 1:
        raise InputError(f"{size:,} rows cannot be held out of {rows:,}")
    return train.hold_out(size / rows if size > 1 else size, data.split_by)


def _source(section: schema.Source, recipe: schema.Recipe) -> Source:
    """Find a source's files. For one on the Hub, also pin its revision and say which they are."""
    data, (split, row_slice) = recipe.data, parse_split(section.split or "train")
    if section.hub:
        found = HubData.open(section.hub, section.revision or "main")
        section.revision = found.revision
        section.split = section.split or (None if section.data_files else split)
        files = hub_files(found, section.subset, split, section.data_files or ())
        names = ", ".join(x.name.removeprefix(f"{found.name}/") for x in files[:FILES_NAMED])
        rest = f" and {len(files) - FILES_NAMED:,} more" * (len(files) > FILES_NAMED)
        info(
            f"files  {found.name} at {found.revision[:10]}, {section.split or split}: {names}{rest}"
        )
    else:
        files = local_files(section.path or "")
    return Source(
        section.hub or section.path or "",
        files,
        data.columns if section.columns is None else section.columns,
        section.format,
        section.system or data.system,
        section.limit,
        section.repeat,
        recipe.task.dataset_kind,
        section.encoding or data.encoding,
        Sample(section.sample, recipe.training.seed) if section.sample else None,
        tuple(section.header or data.header or ()),
        slice=row_slice,
        prompt_template=tuple(section.prompt_template or data.prompt_template or ()),
    )


def _require_effect(
    data: schema.Data,
    groups: Sequence[dict[str, schema.Source]],
    datasets: Sequence[Dataset],
    origins: Origins,
) -> None:
    """Refuse a prompt template or a column that no row uses, since it is probably misspelt."""
    shared: set[str] = set()
    for group, dataset in zip(groups, datasets, strict=True):
        for (key, section), store in zip(group.items(), dataset.examples.stores, strict=True):
            used = set(store.notes["used"])
            shared |= used if section.columns is None else set()
            _require_used(key, section.columns or {}, used, origins)
            template = section.prompt_template or data.prompt_template
            if template and "prompt template" not in used:
                place = f"{key if section.prompt_template else 'data'}.prompt_template"
                fields = ", ".join(template_fields(*template))
                raise origins.error(
                    place, f"{place}: no row of {key} has any of its fields ({fields})"
                )
    _require_used("data", data.columns, shared, origins)


def _require_used(
    key: str, columns: dict[str, str | None], used: set[str], origins: Origins
) -> None:
    for ours in columns.keys() - used:
        problem = unused_column(ours, columns[ours])
        raise origins.error(f"{key}.columns.{ours}", f"{key}.columns: {problem}")


def _summary(dataset: Dataset) -> str:
    ignored = ", ".join(dataset.total("ignored"))
    text = f"{counted(len(dataset.examples), 'row')} ({', '.join(dataset.total('formats'))}), "
    text += f"{dataset.tokens:,} tokens"
    if dataset.trained_tokens:
        text += f", {dataset.trained_tokens / dataset.tokens:.0%} of them trained"
    return f"{text}; fields not used: {ignored}" if ignored else text
