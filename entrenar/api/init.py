"""`entrenar init`: writing a first recipe for a model and a data file, and saying why."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from engine.data.chat.builtin_templates import BUILTIN_TEMPLATES
from engine.data.dataset import Dataset
from engine.data.formats.row_formats import DatasetKind
from engine.data.formats.row_parser import RowParser
from engine.data.labels import Problem
from engine.data.readers.file_types import PLAIN_TEXT, suffix_of
from engine.data.readers.files import read_records
from engine.data.rows import Conversation, Pair, Prompt, Row, Scored, Vote
from engine.data.source_reader import LengthLimit
from engine.data.sources import local_files
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.data.values import Fields, field_name
from engine.errors import InputError
from engine.events import warn
from engine.formats.tokenizer import SavedTemplate
from engine.models.config import ModelConfig
from engine.models.pretrained import PretrainedModel
from entrenar.api.arguments import refuse_given
from entrenar.api.held_out import template_of, template_setting
from entrenar.data.survey import KNOWN, Survey
from entrenar.data_reader import Columns, DataReader
from entrenar.job.job import sentence_config
from entrenar.job.schedule import ENCODER_EPOCHS
from entrenar.metrics import BUILT_IN_METRICS, TOOL_CALL_MATCH
from entrenar.outputs import check_file
from entrenar.recipe.draft import Draft, Key
from entrenar.results import Result
from entrenar.tasks import TASKS
from entrenar.tasks.base import Task
from entrenar.tasks.distill import DistillTask, open_teacher, require_same_vocabulary
from entrenar.tasks.grpo import GrpoTask
from entrenar.tasks.kto import KtoTask, balancing, count_votes, is_uneven
from entrenar.text import counted

ROWS_SURVEYED, CHARACTERS_SURVEYED = 20_000, 1 << 25  # a file may be sorted by its labels
SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ROWS_PARSED, ROWS_TO_VALIDATE, VALIDATION_ROWS = 200, 50, 500
SHORTEST_LIMIT, MOST_EPOCHS = 128, 4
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


def init(
    name: str,
    data: Path,
    starter: str,
    column: Columns,
    encoding: str | None,
    chat_template: str | None,
    teacher: str | None,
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
    inputs = [*files, *model.files(), *([Path(chat_template)] if chat_template else [])]
    check_file(output, inputs, overwrite)
    tokenizer = replace(model.example_tokenizer(), special_tokens="error")
    reader = DataReader(tokenizer).with_options(column, encoding)
    survey, draft = _survey(files, reader), Draft(output, {}, {})
    starter = "distill" if teacher and starter == "lora" else starter
    task = _choose_task(draft, survey, starter, model.config)
    if not isinstance(task, DistillTask):
        refuse_given(f"with the task {task.name}", teacher=teacher)
    sentence = sentence_config(task, model.config)
    reader = replace(reader, tokenizer=(tokenizer := replace(tokenizer, sentence=sentence)))
    ignored = {name: None for name, theirs in reader.columns.items() if not theirs}
    reader = replace(reader, columns=(columns := survey.columns(task.dataset_kind) | ignored))
    draft.keys["data.train"] = Key(draft.relative(data), "a file or a glob, or a list of sources")
    if columns:
        draft.propose("data.columns", columns, "our names, and the file's")
    if encoding:
        draft.keys["data.encoding"] = Key(encoding, "of the file")
    chats = _conversations(survey.rows[:ROWS_PARSED], RowParser(columns, kind=task.dataset_kind))
    if not task.uses_chat_template or model.config.encoder:
        refuse_given(f"with the task {task.name}", chat_template=chat_template)
    elif template := _choose_template(draft, chat_template, chats, tokenizer):
        reader = reader.with_template(template)

    advice = "that is the model's context; shorten the row, or choose another model"
    limit = LengthLimit.of_model(tokenizer.max_length)._replace(advice=advice)
    dataset = reader.dataset(data, task.dataset_kind, limit)
    has_plain_text = any(suffix_of(file) in PLAIN_TEXT for file in files)
    is_encoder = bool(model.config.encoder) and task.has_head
    _choose_sizes(draft, dataset, task, has_plain_text, ENCODER_EPOCHS if is_encoder else 1)
    task = _choose_label_keys(draft, dataset, task, model)
    task.head_labels([dataset], model.config.labels)
    if isinstance(task, KtoTask):
        _choose_vote_weights(draft, dataset)
    _choose_metrics(draft, dataset, task, chats)
    _choose_weights(draft, model, starter)
    if isinstance(task, DistillTask):
        _choose_teacher(draft, teacher, tokenizer)
    if model.config.has_lm_head and not task.uses_chat_template:
        advice = f"an encoder such as {SMALL_ENCODER} learns this faster, and often better"
        draft.propose("model.path", draft.keys["model.path"].value, advice)
    if starter not in TASKS and dataset.total("formats").keys() == {"text"} and survey.content[1:]:
        flags = "‹column› label=NAME, or ‹column› prompt=NAME ‹column› completion=NAME"
        warn(f"this recipe only continues the text; to predict another field, pass {flags}")
    draft.write(inputs, overwrite)
    return draft.result(len(dataset.examples))


def _survey(files: Sequence[Path], reader: DataReader) -> Survey:
    ignored = {field_name(name) for name, theirs in reader.columns.items() if not theirs}
    known = {*KNOWN, *(field_name(x) for x in reader.columns.values() if x)}
    with_rows = [file for file in files if suffix_of(file) not in PLAIN_TEXT]
    records = (
        record for file in with_rows for record in read_records(file, reader.encoding, known)
    )
    rows, characters = list[Fields](), 0
    for _, fields in islice(records, ROWS_SURVEYED):
        if (characters := characters + len(str(fields))) > CHARACTERS_SURVEYED and rows:
            break
        if isinstance(fields, dict):
            rows.append({key: x for key, x in fields.items() if field_name(key) not in ignored})
    return Survey(rows, {ours: theirs for ours, theirs in reader.columns.items() if theirs})


def _choose_task(draft: Draft, survey: Survey, starter: str, config: ModelConfig) -> Task:
    if starter in TASKS:
        task, reason = TASKS[starter](), "as it was asked for"
    else:
        kind, reason = survey.kind() if config.has_lm_head else survey.kind_without_generation()
        if config.labels and config.labels.problem is Problem.VALUE and kind is DatasetKind.CLASSES:
            kind, reason = DatasetKind.VALUES, "the model's head gives one number"
        task = next(x() for x in TASKS.values() if x.dataset_kind is kind)
    draft.propose("task.name", task.name, reason)
    draft.keys.update({f"task.{key}": Key(*setting) for key, setting in task.starter_keys.items()})
    return task


def _conversations(rows: Sequence[Fields], parse_row: RowParser) -> list[Conversation]:
    found: list[Row] = []
    for fields in rows:
        with suppress(InputError):  # reading the whole file will report it
            match parse_row(fields):
                case Pair(row) | Prompt(row) | Vote(row) | Scored(Pair(row)):
                    found.append(row)
                case row:
                    found.append(row)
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
        value = place if isinstance(setting, str) else {"from": place}
        draft.keys[key] = Key(value, "in place of the model's own")
        return template_of(named)
    has_tools = any(x.tools or any("tool_calls" in y for y in x.messages) for x in chats)
    if has_tools and not (own and "tool_calls" in own.keys):
        draft.propose(key, "chatml", "the rows have tools, and the model has no template for them")
        return BUILTIN_TEMPLATES["chatml"]
    if not chats or own:
        return None
    opening = "{{- bos_token -}}\n" if tokenizer.raw.opening_ids else ""
    template = SavedTemplate(opening + PLAIN_TEMPLATE, draft.output.with_suffix(".jinja"))
    draft.files[template.file] = template.source
    draft.propose(key, template.file.name, "the model has none; or chatml, or {from: HUB_ID}")
    return template


def _choose_sizes(
    draft: Draft, dataset: Dataset, task: Task, has_plain_text: bool, least_epochs: int
) -> None:
    rows, longest = len(dataset.examples), int(dataset.examples.rows["longest"].max())
    share, why = None, f"under {ROWS_TO_VALIDATE} rows are too few to hold any out; or a file"
    if rows >= ROWS_TO_VALIDATE:
        share = float(f"{min(0.1, VALIDATION_ROWS / rows):.1g}")
        why = f"about {counted(round(share * rows), 'row')} are held out to judge the result"
    draft.propose("data.val", share, why)
    least = dataset.limit.window if has_plain_text else SHORTEST_LIMIT
    room = longest if has_plain_text else longest + longest // 4  # for rows that are added later
    length = min(max(least, 1 << (room - 1).bit_length()), dataset.limit.tokens)
    draft.propose("data.max_length", length, f"tokens; the longest row has {longest:,}")
    draft.keys["data.overlong"] = Key("error", "for longer rows: error, drop or truncate")
    per_epoch = math.ceil(rows * (1 - (share or 0)) / task.batch_size)
    epochs = min(max(math.ceil(task.enough_steps / per_epoch), least_epochs), MOST_EPOCHS)
    why = f"each has {counted(per_epoch, 'step')}, and about {task.enough_steps:,} are enough"
    why += f"; an encoder takes at least {least_epochs} epochs" * (least_epochs > 1)
    draft.propose("training.epochs", epochs, why)
    draft.keys["training.batch_size"] = Key(task.batch_size, "rows in a step; it costs no memory")


def _choose_label_keys(draft: Draft, dataset: Dataset, task: Task, model: PretrainedModel) -> Task:
    """Propose the keys that depend on the range of the rows' numbers, and return the task."""
    if task.dataset_kind not in (DatasetKind.VALUES, DatasetKind.EMBEDDING):
        return task
    labels = {row.metadata for row in dataset.examples} - {None}
    if task.has_head and model.config.labels and labels == {0, 1}:
        draft.propose("task.loss", "bce", "the labels are 0 and 1, as a reranker's are")
        return task.model_copy(update={"loss": "bce"})
    if labels and not task.has_head:
        draft.propose("task.max_score", max(math.ceil(max(labels)), 1), "that a label may be")
    return task


def _choose_vote_weights(draft: Draft, dataset: Dataset) -> None:
    good, bad = count_votes(dataset)
    if good and bad and is_uneven(good, bad):
        for key, weight in balancing(good, bad).items():
            draft.propose(f"task.{key}", weight, f"to balance {good:,} good and {bad:,} bad")


def _choose_metrics(
    draft: Draft, dataset: Dataset, task: Task, chats: Sequence[Conversation]
) -> None:
    keys = draft.keys
    if isinstance(task, GrpoTask):
        _choose_rewards(draft, [row.metadata["answer"] for row in dataset.examples])
    has_references = task.has_lm_head and not isinstance(task, KtoTask)
    if not has_references or not keys["data.val"].value or "text" in dataset.total("formats"):
        return
    keys["eval.metrics"] = Key([], f"any of {', '.join(BUILT_IN_METRICS)}, or file.py:function")
    calling = sum(any("tool_calls" in message for message in chat.messages) for chat in chats)
    reads_calls = keys.get("data.chat_template", Key("", "")).value == "chatml"
    if reads_calls and 3 * calling >= len(chats) > 0:  # so that the held-out rows will have some
        draft.propose("eval.metrics", [TOOL_CALL_MATCH], "the rows have tool calls")


def _choose_rewards(draft: Draft, answers: Sequence[str | None]) -> None:
    if all(answer and answer.strip() for answer in answers):
        draft.propose("task.rewards", ["exact_match"], "every row has an answer to match")
        if all(re.search(FINAL_ANSWER, answer or "") for answer in answers):
            draft.propose("eval.extract", FINAL_ANSWER, "every answer ends in such a result")
        return
    file = draft.output.with_name(f"{draft.output.stem}_rewards.py")
    draft.propose("task.rewards", [f"{file.name}:reward"], "the rows have no answers")
    if not file.exists():  # one that is there is the user's own by now
        draft.files[file] = REWARDS
        warn(f"write your reward in {file}; the one that is there only prefers short answers")


def _choose_teacher(draft: Draft, name: str | None, tokenizer: ExampleTokenizer) -> None:
    if name is None:
        warn("set task.teacher, or pass ‹teacher›; for now it is the student itself")
        path = draft.keys["model.path"].value
    else:
        require_same_vocabulary(tokenizer, open_teacher(name).example_tokenizer(), name)
        path = draft.relative(Path(name)) if Path(name).exists() else name
    draft.keys["task.teacher"] = Key(path, "any model with the same vocabulary")


def _choose_weights(draft: Draft, model: PretrainedModel, starter: str) -> None:
    base, keys = model.base, draft.keys
    path = base.name if base.revision else draft.relative(base.folder)
    keys["model.path"] = Key(path, "a Hub id or a folder")
    quantize = "nf4" if starter == "qlora" or model.config.saved_in_nf4 else "none"
    keys["model.quantize"] = Key(quantize, "nf4 is QLoRA, in 4 bits; int8 is faster on a CPU")
    if starter == "full":
        keys["lora"] = Key(False, "every weight is trained")
    else:
        if not model.config.moe:  # whose experts would each take a rank that is set
            keys["lora.rank"] = Key(16, "or lora: false, to train every weight")
        keys["lora.target_modules"] = Key("all-linear", "or a list of layers' names")
    keys["optimizer.lr"] = Key("auto", "from the task, the model's width and the run's length")
    keys["optimizer.schedule"] = Key("cosine", "or linear, constant")
    keys["export"] = Key([], "after training, such as [merged, q4_k_m]")
