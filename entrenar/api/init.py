"""`entrenar init`: writing a first recipe for a model and a data file, and saying why."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from engine.data.chat.builtin_templates import BUILTIN_TEMPLATES
from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.readers.file_types import PLAIN_TEXT, suffix_of
from engine.data.readers.files import read_records
from engine.data.rows import Conversation, Pair, Prompt
from engine.data.source_reader import LengthLimit
from engine.data.sources import local_files
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.data.values import Fields, field_name
from engine.errors import InputError
from engine.events import warn
from engine.formats.files import StagedOutputs
from engine.formats.tokenizer import SavedTemplate
from engine.models.pretrained import PretrainedModel
from entrenar.api.arguments import refuse_given
from entrenar.api.held_out import template_of, template_setting
from entrenar.data.survey import KNOWN, Survey
from entrenar.data_reader import Columns, DataReader
from entrenar.metrics import BUILT_IN_METRICS, TOOL_CALL_MATCH
from entrenar.outputs import check_file
from entrenar.recipe import yaml_text
from entrenar.results import Result
from entrenar.tasks import TASKS
from entrenar.tasks.base import Task
from entrenar.text import counted, one_line, plain, table

ROWS_SURVEYED, CHARACTERS_SURVEYED = 20_000, 1 << 25  # a file may be sorted by its labels
ROWS_PARSED, ROWS_TO_VALIDATE, VALIDATION_ROWS = 200, 50, 500
SHORTEST_LIMIT, BATCH_SIZE, MOST_EPOCHS = 128, 8, 4
FINAL_ANSWER = r"#### *(.+)"  # as in GSM8K
# For a base model, in tokens that it has trained.
PLAIN_TEMPLATE = """\
{%- for message in messages -%}
{{- message.role | capitalize }}: {{ message.content -}}
{{- (eos_token if message.role == 'assistant' else '') + '\\n' -}}
{%- endfor -%}
{{- 'Assistant:' if add_generation_prompt else '' -}}
"""
REWARDS = '''\
def reward(prompts, completions, **columns):
    """Return a number for each answer, higher for a better one. This example prefers short ones."""
    texts = [x if isinstance(x, str) else x[0]["content"] for x in completions]
    return [-len(text) / 100 for text in texts]
'''
HEADER = "# Check it with `entrenar validate` and `entrenar plan`, and then `entrenar train` it.\n"


class Key(NamedTuple):
    """A key's value in the recipe, and the comment beside it."""

    value: Any
    comment: str
    is_proposal: bool = False  # the comment says why the data calls for this value


class Draft(NamedTuple):
    """A recipe that is being written: its dotted keys, and the files that go beside it."""

    output: Path
    keys: dict[str, Key]
    files: dict[Path, str]

    def relative(self, path: Path) -> str:
        return os.path.relpath(path.parent.resolve() / path.name, self.output.resolve().parent)

    def text(self) -> str:
        lines, order = (
            [],
            ["model", "task", "data", "lora", "optimizer", "training", "eval", "export"],
        )
        for name in order:
            own = {
                k.partition(".")[2]: x for k, x in self.keys.items() if k.partition(".")[0] == name
            }
            lines += [f"{name}:"] * bool(own and "" not in own)
            for key, (value, comment, _) in own.items():
                lines.append(
                    f"{'  ' + key if key else name}: {_yaml(value)}  # {plain(one_line(comment))}"
                )
        return HEADER + "\n".join(lines) + "\n"


def init(
    name: str,
    data: Path,
    starter: str,
    column: Columns,
    encoding: str | None,
    chat_template: str | None,
    output: Path,
    overwrite: bool,
) -> Result:
    """Write a commented recipe for a model and a data file. `starter` may name its task."""
    model = PretrainedModel.peek(name)
    if model.adapter:
        raise InputError("‹model› is an adapter; name its base, and then set lora.init_from", name)
    if starter == "full" and model.config.saved_in_nf4:
        raise InputError("this model is saved in NF4, so it cannot be trained whole", name)
    files = [file.fetch() for file in local_files(str(data))]
    check_file(output, inputs := [*files, *model.files()], overwrite)
    tokenizer = replace(model.example_tokenizer(), special_tokens="error")
    reader = DataReader(tokenizer).with_options(column, encoding)
    survey, draft = _survey(files, reader), Draft(output, {}, {})
    task = _choose_task(draft, survey, starter)
    ignored = {name: None for name, theirs in reader.columns.items() if not theirs}
    reader = replace(reader, columns=(columns := survey.columns(task.dataset_kind) | ignored))
    draft.keys["data.train"] = Key(draft.relative(data), "a file or a glob, or a list of sources")
    if columns:
        draft.keys["data.columns"] = Key(columns, "our names, and the file's", is_proposal=True)
    if encoding:
        draft.keys["data.encoding"] = Key(encoding, "of the file")
    chats = _conversations(survey.rows[:ROWS_PARSED], RowParser(columns, kind=task.dataset_kind))
    if task.has_head:
        refuse_given(f"with the task {task.name}", chat_template=chat_template)
    elif template := _choose_template(draft, chat_template, chats, tokenizer):
        reader = reader.with_template(template)

    advice = "that is the model's context; shorten the row, or choose another model"
    limit = LengthLimit.of_model(tokenizer.max_length)._replace(advice=advice)
    dataset = reader.dataset(data, task.dataset_kind, limit)
    task.head_labels([dataset], model.config.labels)
    _choose_sizes(
        draft, dataset, task, has_plain_text=any(suffix_of(x) in PLAIN_TEXT for x in files)
    )
    _choose_metrics(draft, dataset, task, chats)
    _choose_weights(draft, model, starter)
    for file in draft.files:
        check_file(file, [output, *inputs], overwrite)
    with StagedOutputs() as staging:
        for file, text in {output: draft.text(), **draft.files}.items():
            staging.stage(file).write_text(text, encoding="utf-8")

    proposals = {key: x for key, x in draft.keys.items() if x.is_proposal}
    lines = table([[f"  {key}: {_yaml(x.value)}", x.comment] for key, x in proposals.items()])
    fields = {
        "output": str(output),
        "rows": len(dataset.examples),
        "columns": columns,
        "task": task.name,
    }
    fields["reasons"] = {key: x.comment for key, x in proposals.items()}
    return Result(
        fields, "\n".join([f"Wrote {output}, for {counted(len(dataset.examples), 'row')}:", *lines])
    )


def _survey(files: Sequence[Path], reader: DataReader) -> Survey:
    ignored = {field_name(name) for name, theirs in reader.columns.items() if not theirs}
    known = {*KNOWN, *(field_name(x) for x in reader.columns.values() if x)}
    tables = (
        read_records(x, reader.encoding, known) for x in files if suffix_of(x) not in PLAIN_TEXT
    )
    rows, characters = list[Fields](), 0
    for _, fields in islice((record for records in tables for record in records), ROWS_SURVEYED):
        if (characters := characters + len(str(fields))) > CHARACTERS_SURVEYED and rows:
            break
        if isinstance(fields, dict):
            rows.append({key: x for key, x in fields.items() if field_name(key) not in ignored})
    return Survey(rows, {ours: theirs for ours, theirs in reader.columns.items() if theirs})


def _choose_task(draft: Draft, survey: Survey, starter: str) -> Task:
    if starter in TASKS:
        task, reason = TASKS[starter](), "as it was asked for"
    else:
        kind, reason = survey.kind()
        task = next(x() for x in TASKS.values() if x.dataset_kind is kind)
    draft.keys["task.name"] = Key(task.name, reason, is_proposal=True)
    draft.keys.update({f"task.{key}": Key(*setting) for key, setting in task.starter_keys.items()})
    return task


def _conversations(rows: Sequence[Fields], parse_row: RowParser) -> list[Conversation]:
    found = []
    for fields in rows:
        with suppress(InputError):  # reading the whole file will report it
            row = parse_row(fields)
            found.append(
                row.chosen if isinstance(row, Pair) else row.row if isinstance(row, Prompt) else row
            )
    return [row for row in found if isinstance(row, Conversation)]


def _choose_template(
    draft: Draft, named: str | None, chats: Sequence[Conversation], tokenizer: ExampleTokenizer
) -> SavedTemplate | None:
    """Return the template to use in place of the model's own, if one is named or is needed."""
    key, own = "data.chat_template", tokenizer.raw.template if chats else None
    if named:
        setting = template_setting(named)
        path = Path(setting if isinstance(setting, str) else setting.model)
        place = draft.relative(path) if path.is_absolute() else str(path)
        draft.keys[key] = Key(
            place if isinstance(setting, str) else {"from": place}, "in place of the model's own"
        )
        return template_of(named)
    has_tools = any(x.tools or any("tool_calls" in y for y in x.messages) for x in chats)
    if has_tools and not (own and "tool_calls" in own.keys):
        draft.keys[key] = Key(
            "chatml", "the rows have tools, and the model has no template for them", True
        )
        return BUILTIN_TEMPLATES["chatml"]
    if not chats or own:
        return None
    opening = "{{- bos_token -}}\n" if tokenizer.raw.opening_ids else ""
    template = SavedTemplate(opening + PLAIN_TEMPLATE, draft.output.with_suffix(".jinja"))
    draft.files[template.file] = template.source
    draft.keys[key] = Key(
        template.file.name, "the model has none; or chatml, or {from: HUB_ID}", True
    )
    return template


def _choose_sizes(draft: Draft, dataset: Dataset, task: Task, has_plain_text: bool) -> None:
    rows, longest = len(dataset.examples), int(dataset.examples.rows["longest"].max())
    share, why = None, f"under {ROWS_TO_VALIDATE} rows are too few to hold any out; or a file"
    if rows >= ROWS_TO_VALIDATE:
        share = float(f"{min(0.1, VALIDATION_ROWS / rows):.1g}")
        why = f"about {counted(round(share * rows), 'row')} are held out to judge the result"
    draft.keys["data.val"] = Key(share, why, is_proposal=True)
    least = dataset.limit.window if has_plain_text else SHORTEST_LIMIT
    length = min(
        max(least, 1 << (longest - 1 + longest // 4 * (not has_plain_text)).bit_length()),
        dataset.limit.tokens,
    )
    draft.keys["data.max_length"] = Key(length, f"tokens; the longest row has {longest:,}", True)
    draft.keys["data.overlong"] = Key("error", "for longer rows: error, drop or truncate")
    per_epoch = math.ceil(rows * (1 - (share or 0)) / BATCH_SIZE)
    epochs = min(math.ceil(task.enough_steps / per_epoch), MOST_EPOCHS)
    why = f"each has {counted(per_epoch, 'step')}, and about {task.enough_steps:,} are enough"
    draft.keys["training.epochs"] = Key(epochs, why, is_proposal=True)
    draft.keys["training.batch_size"] = Key(BATCH_SIZE, "rows in a step; it costs no memory")


def _choose_metrics(
    draft: Draft, dataset: Dataset, task: Task, chats: Sequence[Conversation]
) -> None:
    keys = draft.keys
    if task.dataset_kind is DatasetKind.PROMPTS:
        _choose_rewards(draft, [row.metadata["answer"] for row in dataset.examples])
    if task.has_head or not keys["data.val"].value or "text" in dataset.total("formats"):
        return
    keys["eval.metrics"] = Key([], f"any of {', '.join(BUILT_IN_METRICS)}, or file.py:function")
    calling = sum(any("tool_calls" in message for message in chat.messages) for chat in chats)
    reads_calls = keys.get("data.chat_template", Key("", "")).value == "chatml"
    if reads_calls and 3 * calling >= len(chats) > 0:  # so that the held-out rows will have some
        keys["eval.metrics"] = Key([TOOL_CALL_MATCH], "the rows have tool calls", is_proposal=True)


def _choose_rewards(draft: Draft, answers: Sequence[str | None]) -> None:
    if all(answer and answer.strip() for answer in answers):
        draft.keys["task.rewards"] = Key(["exact_match"], "every row has an answer to match", True)
        if all(re.search(FINAL_ANSWER, answer or "") for answer in answers):
            draft.keys["eval.extract"] = Key(
                FINAL_ANSWER, "every answer ends in such a result", True
            )
        return
    draft.files[file := draft.output.with_name(f"{draft.output.stem}_rewards.py")] = REWARDS
    draft.keys["task.rewards"] = Key(
        [f"{file.name}:reward"], "the rows have no answers to match", True
    )
    warn(f"write your reward in {file}; the one that is there only prefers short answers")


def _choose_weights(draft: Draft, model: PretrainedModel, starter: str) -> None:
    base, keys = model.base, draft.keys
    keys["model.path"] = Key(
        base.name if base.revision else draft.relative(base.folder), "a Hub id or a folder"
    )
    quantize = "nf4" if starter == "qlora" or model.config.saved_in_nf4 else "none"
    keys["model.quantize"] = Key(
        quantize, "nf4 holds the base model in 4 bits (QLoRA); int8 is faster on a CPU"
    )
    if starter == "full":
        keys["lora"] = Key(False, "every weight is trained")
    else:
        keys["lora.rank"] = Key(16, "or lora: false, to train every weight")
        keys["lora.target_modules"] = Key("all-linear", "or a list of layers' names")
    keys["optimizer.lr"] = Key("auto", "from the task, the model's width and the run's length")
    keys["optimizer.schedule"] = Key("cosine", "or linear, constant")
    keys["export"] = Key([], "after training, such as [merged, q4_k_m]")


def _yaml(value: Any) -> str:
    """Return a value as YAML on one line."""
    return yaml_text.dump([value], in_one_line=True).strip()[1:-1]
