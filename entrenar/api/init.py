"""`entrenar init`: writing a first recipe for a model and a data file."""

import os
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from engine.data.dataset import Dataset
from engine.data.formats.row_formats import FIELDS, DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.readers.file_types import PLAIN_TEXT, suffix_of
from engine.data.readers.files import read_records
from engine.data.rows import Conversation, Pair
from engine.data.source_reader import LengthLimit
from engine.data.sources import local_files
from engine.data.values import field_name
from engine.errors import InputError
from engine.formats.files import StagedOutputs
from engine.formats.tokenizer import SavedTemplate
from engine.models.pretrained import PretrainedModel
from entrenar.data_reader import Columns, DataReader
from entrenar.outputs import check_file
from entrenar.recipe import yaml_text
from entrenar.results import Result
from entrenar.tasks import TASKS
from entrenar.tasks.sft import SftTask
from entrenar.text import counted

# What people call our fields, the likeliest first.
SYNONYMS = {
    "messages": "conversation chat dialogue dialog",
    "instruction": "instruction prompt question query problem user input",
    "input": "input context passage",
    "output": "output completion answer response solution target assistant chosen",
    "system": "system system_prompt system_message",
    "text": "content document body sentence",
}
PAIR_SYNONYMS = {
    "prompt": "prompt instruction question query problem input",
    "chosen": "chosen chosen_response response_chosen preferred accepted",
    "rejected": "rejected rejected_response response_rejected dispreferred",
    "system": SYNONYMS["system"],
}
KNOWN = {*FIELDS, *" ".join([*SYNONYMS.values(), *PAIR_SYNONYMS.values()]).split()}
ROWS_SAMPLED, ROWS_TO_VALIDATE = 100, 50
# For a base model, in tokens that it has trained.
PLAIN_TEMPLATE = """\
{%- for message in messages -%}
{{- message.role | capitalize }}: {{ message.content -}}
{{- (eos_token if message.role == 'assistant' else '') + '\\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt else '' -}}
"""
RECIPE = """\
# Check it with `entrenar validate`, see its memory with `entrenar plan`, then `entrenar train`.
model:
  path: {model}
  quantize: {quantize}  # nf4 holds the base model in 4 bits (QLoRA); int8 is faster on a CPU
{task}data:
{data}
{lora}
optimizer:
  lr: auto  # {rates}
  schedule: cosine  # or linear, constant
training:
  epochs: 1
  batch_size: 8  # rows in a step; it costs no memory
export: []  # after training, such as [merged, q4_k_m]
"""
LORA = """\
lora:  # false trains every weight
  rank: 16
  target_modules: all-linear  # or a list of layers' names"""
FULL = "lora: false  # every weight is trained"


def init(
    name: str,
    data: Path,
    starter: str,
    column: Columns,
    encoding: str | None,
    output: Path,
    overwrite: bool,
) -> Result:
    """Write a commented recipe for a model and a data file."""
    task = TASKS.get(starter, SftTask)
    model = PretrainedModel.peek(name)
    if model.adapter:
        raise InputError("‹model› is an adapter; name its base, and then set lora.init_from", name)
    if starter == "full" and model.config.saved_in_nf4:
        raise InputError("this model is saved in NF4, so it cannot be trained whole", name)
    files = [file.fetch() for file in local_files(str(data))]
    check_file(output, [*files, *model.files()], overwrite)
    tokenizer = replace(model.example_tokenizer(), special_tokens="error")
    reader = DataReader(tokenizer).with_options(column, encoding)
    ignored = {field_name(name) for name, theirs in reader.columns.items() if not theirs}
    sample = _sample(files[0], reader.encoding, ignored)
    kind = task.dataset_kind
    guess = _guess_pair if kind is DatasetKind.PAIRS else _guess_columns
    columns = reader.columns if any(reader.columns.values()) else guess(sample) | reader.columns
    keys = dict[str, tuple[Any, str]]()
    keys["train"] = (_from(output, data), "a file or a glob, or a list of sources")
    keys |= {"columns": (columns, "our names, and the file's")} if columns else {}
    keys |= {"encoding": (encoding, "of the file")} if encoding else {}
    template = None
    if not model.tokenizer.template and _needs_template(sample, RowParser(columns, kind=kind)):
        opening = "{{- bos_token -}}\n" if tokenizer.raw.opening_ids else ""
        template = SavedTemplate(opening + PLAIN_TEMPLATE, output.with_suffix(".jinja"))
        check_file(template.file, [output, *files], overwrite)
        tokenizer = replace(tokenizer, saved=model.tokenizer.with_template(template))
        keys["chat_template"] = (template.file.name, "as the model has none; or {from: HUB_ID}")

    advice = "that is the model's context; shorten the row, or choose another model"
    limit = LengthLimit.of_model(tokenizer.max_length)._replace(advice=advice)
    dataset = replace(reader, tokenizer=tokenizer, columns=columns).dataset(data, kind, limit)
    keys |= _sizes(dataset, limit)
    rates = "{:.0e} for LoRA, {:.0e} for all weights".format(*task.learning_rates)
    text = RECIPE.format(
        model=_yaml(model.base.name if model.base.revision else _from(output, model.base.folder)),
        quantize="nf4" if starter == "qlora" or model.config.saved_in_nf4 else "none",
        data="\n".join(f"  {k}: {_yaml(x)}  # {why}" for k, (x, why) in keys.items()),
        task=f"task:\n{task.starter_keys}" if task.starter_keys else "",
        rates=rates.replace("e-0", "e-"),
        lora=FULL if starter == "full" else LORA,
    )
    with StagedOutputs() as staging:
        staging.stage(output).write_text(text, encoding="utf-8")
        if template:
            staging.stage(template.file).write_text(template.source, encoding="utf-8")
    fields = {"output": str(output), "rows": len(dataset.examples), "columns": columns}
    mapping = "".join(f", {theirs} as the {ours}" for ours, theirs in columns.items() if theirs)
    return Result(fields, f"Wrote {output}, for {counted(len(dataset.examples), 'row')}{mapping}")


def _sample(path: Path, encoding: str, ignored: set[str]) -> list[dict[str, Any]]:
    records = () if suffix_of(path) in PLAIN_TEXT else read_records(path, encoding, KNOWN)
    rows = [fields for _, fields in islice(records, ROWS_SAMPLED) if isinstance(fields, dict)]
    return [{key: x for key, x in row.items() if field_name(key) not in ignored} for row in rows]


def _found(sample: list[dict[str, Any]], synonyms: dict[str, str]) -> dict[str, str]:
    found, left = {}, {field_name(name): name for row in sample for name in row}
    for ours, names in synonyms.items():
        if theirs := next((name for name in names.split() if name in left), None):
            found[ours] = left.pop(theirs)
    return found


def _guess_pair(sample: list[dict[str, Any]]) -> dict[str, str]:
    return {ours: x for ours, x in _found(sample, PAIR_SYNONYMS).items() if ours != field_name(x)}


def _guess_columns(sample: list[dict[str, Any]]) -> dict[str, str]:
    written = {field_name(name): name for row in sample for name in row}
    found = _found(sample, SYNONYMS)
    if {"messages", "conversations", "input_ids"} & written.keys() or not written:
        used = ["system"]
    elif {"instruction", "output"} <= found.keys() and "messages" not in found:
        used = ["instruction", "input", "output", "system"]
    elif "messages" in found or ("text" in found and "text" not in written):
        used = ["messages", "system"] if "messages" in found else ["text"]
    elif written.keys() & set(FIELDS):
        used = []
    else:
        flags = "‹column› prompt=NAME ‹column› completion=NAME"
        raise InputError(f"say which of {', '.join(written.values())} to train on: {flags}")
    is_pair = "input" not in found and not {"instruction", "history"} & written.keys()
    ours_for = {"instruction": "prompt", "output": "completion"} if is_pair else {}
    columns = {ours_for.get(ours, ours): found[ours] for ours in used if ours in found}
    return {ours: theirs for ours, theirs in columns.items() if ours != field_name(theirs)}


def _needs_template(sample: list[dict[str, Any]], parse_row: RowParser) -> bool:
    with suppress(InputError):
        rows = (x.chosen if isinstance(x, Pair) else x for x in map(parse_row, sample))
        return any(isinstance(row, Conversation) for row in rows)
    return False


def _sizes(dataset: Dataset, limit: LengthLimit) -> dict[str, tuple[Any, str]]:
    rows, longest = len(dataset.examples), int(dataset.examples.rows["longest"].max())
    share = float(f"{min(0.05, 1000 / rows):.1g}") if rows >= ROWS_TO_VALIDATE else None
    length = max(limit.window, min(1 << (longest - 1).bit_length(), limit.tokens))
    return {
        "val": (share, "a share of the rows to hold out, or a file"),
        "max_length": (length, f"tokens; the longest row has {longest:,}"),
        "overlong": ("error", "for longer rows: error, drop or truncate"),
    }


def _from(recipe: Path, path: Path) -> str:
    return os.path.relpath(path.parent.resolve() / path.name, recipe.resolve().parent)


def _yaml(value: Any) -> str:
    """Return a value as YAML on one line."""
    return yaml_text.dump([value], in_one_line=True).strip()[1:-1]
