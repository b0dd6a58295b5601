"""The row parser, which detects a row's format and checks that no content is dropped."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from engine.data import rows, values
from engine.data.formats import row_formats
from engine.data.formats import unused_fields as unused
from engine.data.formats.dialects import FIELD_NAMES, WRAPPERS
from engine.data.formats.messages import MessageReader, text_of
from engine.data.formats.prompt_template import take_prompt, template_fields
from engine.data.formats.row_formats import CHATS, PAIR, SIDES, DatasetKind, RowFormat
from engine.data.formats.tools import read_tools
from engine.data.rows import Completion, Conversation, Dialogue, Row, Single
from engine.data.values import Fields, checked_text, field_name, is_absent, is_empty
from engine.errors import InputError

PROMPT_NAMES = ("question", "instruction", "input", "query", "problem", *row_formats.CHAT_FIELDS)
# Fields that matter only if the row is trained on.
TRAINING_NAMES = unused.WEIGHTS | unused.ANSWERS | unused.REASONING | unused.LABELS
NEGATIVE = re.compile(r"negative(s|_?\d+)?")
_field_name = lru_cache(maxsize=1024)(field_name)


def _with_answer(row: Dialogue, fields: Fields) -> Dialogue:
    """Return the row with its `answer` field, as in TRL's examples, if that is text or a number."""
    answer = fields.get("answer")
    is_text = isinstance(answer, str | int | float) and not isinstance(answer, bool)
    return rows.with_answer(row, checked_text(answer, "answer")) if is_text else row


def _unwrapped(record: Fields) -> Fields:
    """Return a row's fields by normalized name, including those inside a wrapped request."""
    named = {_field_name(key): value for key, value in record.items()}
    if len(named) < len(record):
        raise InputError(f"two of these fields differ only in case or spaces: {', '.join(record)}")
    for name in named.keys() & WRAPPERS:
        if isinstance(request := named[name], dict) and request.keys() & CHATS:
            named = _unwrapped(named.pop(name)) | named
    return named


def _with_negatives(fields: Fields) -> Fields:
    """Return a row whose `negative` lists its negatives, negative_1, negative_2 and so on too."""
    names = [name for name in fields if NEGATIVE.fullmatch(name)]
    if names in ([], ["negative"]):
        return fields
    values = (fields[name] for name in names)
    listed = [text for x in values for text in (x if isinstance(x, list) else [x])]
    merged = fields[names[0]] if len(names) == 1 else listed
    return {name: x for name, x in fields.items() if name not in names} | {"negative": merged}


@dataclass
class RowParser:
    """A parser of one source's records into rows, which counts the formats and fields seen."""

    # Maps a standard name to the file's; or a name in the file to None, to ignore that field.
    columns: Mapping[str, str | None] = field(default_factory=dict)
    format: str | None = None
    system: str | None = None  # for conversations without their own
    kind: DatasetKind = DatasetKind.EXAMPLES
    prompt_template: Sequence[str] = ()  # the first whose fields a row has makes its prompt
    formats: Counter[str] = field(default_factory=Counter)
    ignored: dict[str, None] = field(default_factory=dict)  # fields, in order
    variables: Fields | None = None  # the chat template's variables on which all rows agree
    _last_format: dict[tuple[Any, ...], RowFormat] = field(default_factory=dict)  # by its fields
    _used: set[str] = field(default_factory=set)

    @property
    def known_names(self) -> set[str]:
        columns = (field_name(x or key) for key, x in self.columns.items())
        return {*row_formats.FIELDS, *columns, *template_fields(*self.prompt_template)}

    @property
    def used(self) -> set[str]:
        """The keys of `columns` that took effect, "system prompt" and "prompt template"."""
        return self._used | {x for x in self.columns if field_name(x) in self._reader.seen_ignored}

    @cached_property
    def _reader(self) -> MessageReader:
        return MessageReader({field_name(x) for x, column in self.columns.items() if not column})

    def __call__(self, record: Fields) -> Row:
        """Parse a record. A null field counts as absent; case and spaces in names are ignored."""
        named, mapped = self._renamed(_unwrapped(record))
        fields = {name: value for name, value in named.items() if not is_absent(value)}
        key = (*record, *fields, isinstance(fields.get("contents"), list))
        format = self._last_format.get(key) or self._detect_format(named, mapped, record)
        self._last_format = {key: format}
        row, read = format.build(fields, self._reader), (*format.required, *format.optional)
        self.formats[format.name] += 1
        self._used.update(mapped.intersection(read))
        inner = row.row if isinstance(row, rows.Scored) else row
        if format.name == PAIR.name and isinstance(getattr(inner, "chosen", inner), rows.Text):
            self._require_no_prompt(named)
        if others := [name for name in fields if name not in read]:
            self._check_unused(others, fields, format, row)
        if self.kind is DatasetKind.PROMPTS:
            return self._prompt(row, fields, {**record, **{x: named[x] for x in mapped}})
        if self.kind is DatasetKind.GENERATION and isinstance(row, Dialogue):
            row = _with_answer(row, fields)
        return rows.with_each_answer(row, lambda answered: self._finish(answered, fields))

    def has_format(self, record: Fields) -> bool:
        """Return whether a record has the fields of one of the formats, whatever they hold."""
        names = self._renamed(_unwrapped(record))[0].keys()
        return any(names >= set(format.required) for format in self.kind.value)

    def _renamed(self, named: Fields) -> tuple[Fields, set[str]]:
        """Return the fields under their standard names, and the names that `columns` mapped."""
        mapped, ignored = {}, self._reader.ignored
        prompt = take_prompt(self.prompt_template, named) if self.prompt_template else None
        if self.columns:
            column = {standard: _field_name(x) for standard, x in self.columns.items() if x}
            mapped = {standard: named[x] for standard, x in column.items() if x in named}
            self._reader.seen_ignored.update(named.keys() & ignored)
            taken = {*column, *column.values()} if mapped else set()
            taken.update(ignored)
            named = {name: x for name, x in named.items() if name not in taken} | mapped
        if prompt is not None:
            name = "prompt" if self.kind.has_prompts else "text"
            if not is_empty(named.get(name)):
                advice = unused.ignore_hint(name)
                raise InputError(f"prompt_template would replace the row's {name}; {advice}")
            named[name] = mapped[name] = prompt
            self._used.add("prompt template")
        for name in sorted(named.keys() & FIELD_NAMES.keys()):
            if (standard := FIELD_NAMES[name]) in ignored:
                self._reader.seen_ignored.add(standard)
                del named[name]
            elif is_empty(named.get(standard)) and not is_empty(named[name]):
                named[standard] = named.pop(name)
        if self.kind is DatasetKind.VOTES and is_absent(named.get("label")) and "kto_tag" in named:
            named["label"] = named.pop("kto_tag")  # LLaMA-Factory's name
        return _with_negatives(named) if self.kind is DatasetKind.EMBEDDING else named, set(mapped)

    def _detect_format(self, fields: Fields, mapped: set[str], record: Fields) -> RowFormat:
        """Detect a row's format, preferring one with a field that `columns` maps."""
        name = row_formats.FORMATS.get(self.format or "")
        formats: list[RowFormat] = [x for x in self.kind.value if name in (None, x.name)]
        if not formats:
            usable = ", ".join(x.name for x in self.kind.value)
            raise InputError(f"the format {self.format} is of no use here; expected {usable}")
        decisive = mapped.difference(row_formats.CHAT_FIELDS)
        formats = [x for x in formats if decisive & {*x.required, *x.optional}] or formats
        if not isinstance(fields.get("contents"), list):  # which is also a common name for a text
            formats = [x for x in formats if x.name != "contents"] or formats
        if not fields.keys().isdisjoint(SIDES) and not decisive:  # messages are then their prompt
            formats.sort(key=lambda x: x.name != PAIR.name or fields.keys().isdisjoint(CHATS))
        for format in formats:
            required = format.required
            nulls = [self.columns.get(key) or key for key in required if is_absent(fields.get(key))]
            if not nulls:
                return format
            is_partial = len(nulls) < len(required) and fields.keys() >= set(required)
            if is_partial and self.kind.needs_answer:
                raise InputError(f"the row has nothing to train: {nulls[0]} is null")
        expected = ", or ".join(" and ".join(x.required) for x in formats)
        found = ", ".join(key + " (null)" * is_absent(value) for key, value in record.items())
        advice = "data.columns gives a file's names for them"
        if "chosen" in fields and self.kind is DatasetKind.EXAMPLES:
            advice = "set task: dpo; or, to train on the preferred answers alone, "
            advice += "set data.columns to {completion: chosen}"
        elif record and all(isinstance(value, dict | list) for value in record.values()):
            advice += ", and each row must be an object of its own, as in pandas' orient='records'"
        raise InputError(f"expected the fields {expected}; found {found or 'none'}; {advice}")

    def _check_unused(self, others: list[str], fields: Fields, format: RowFormat, row: Row) -> None:
        """Record the fields that the format does not read, and reject any that is not metadata."""
        names = format.content_fields
        if self.kind is DatasetKind.PROMPTS:  # a reward function may read any field, even ignored
            names -= TRAINING_NAMES | unused.QUESTIONS
        elif len(self.ignored) < 16:
            self.ignored |= dict.fromkeys(others)
        if self.kind is DatasetKind.EVALUATION or self.kind.is_for_inference:
            names -= TRAINING_NAMES
        if self.kind.needs_answer and isinstance(row, Dialogue):
            unused.require_good_answer(fields)
            if isinstance(row, Conversation) and not row.is_answered:
                answers = sorted({*unused.ANSWERS, "chosen"} & {*others})
                unused.require_redundant(fields, answers, ())
        if self.format != "text" and (needed := [x for x in others if x in names]):
            has_room = "input" in format.optional and is_empty(fields.get("input"))
            prompt = fields.get("prompt", fields.get("instruction"))
            takes_input = has_room and isinstance(prompt, str)
            unused.require_redundant(fields, needed, rows.contents_of(row), takes_input)

    def _require_no_prompt(self, fields: Fields) -> None:
        """Reject a pair of plain texts whose prompt is in a field that would not be read."""
        if "prompt" in fields:
            raise InputError(f"the row's {self.columns.get('prompt') or 'prompt'} is null")
        if name := next((x for x in PROMPT_NAMES if fields.get(x)), None):
            advice = "data.columns gives a file's name for it"
            raise InputError(f"the row has no prompt, and its {name} would be left out; {advice}")

    def _prompt(self, row: Row, fields: Fields, columns: Fields) -> rows.Prompt:
        """Build a GRPO prompt. Reward functions get it as a string if it was written as one."""
        assert isinstance(row, Dialogue)
        if isinstance(row, Completion):
            prompt: object = row.prompt
        else:
            prompt = row.messages[: -1 if row.is_answered else None]
        completed = self._finish(_with_answer(row, fields), fields)
        assert isinstance(completed, Dialogue)
        return rows.Prompt(completed, {**columns, "prompt": prompt})

    def _finish(self, row: Single, fields: Fields) -> Single:
        """Return a row with its tools, template variables and system prompt added."""
        if not isinstance(row, Dialogue):
            return row
        tools = read_tools(fields.get("tools"))
        variables = _variables(fields.get("chat_template_kwargs"))
        if isinstance(row, Conversation) and (listed := read_tools(row.messages[0].get("tools"))):
            tools = [*(tools or ()), *(x for x in listed if x not in (tools or ()))]
        shared = variables if self.variables is None else self.variables
        self.variables = {name: x for name, x in shared.items() if variables.get(name) == x}
        if tools or variables:
            row = row.as_conversation() if isinstance(row, Completion) else row
            row = replace(row, tools=tools, variables=variables)
        if own := self._system_prompt(fields.get("system")):
            row = rows.with_system(row, own)
            unused.require_redundant({"system": own}, ["system"], row.messages[0])
        elif self.system is not None and (new := rows.with_system(row, self.system)) is not row:
            self._used.add("system prompt")
            return new
        return row

    def _system_prompt(self, value: Any) -> str:
        """Return the text of a row's `system`: a string, a list of parts or a message."""
        if not isinstance(value, list | dict) or not value:
            return checked_text(value or "", "system")
        message = value if isinstance(value, dict) else {"content": value}
        return text_of(self._reader([{**message, "role": "system"}], "system")[0])


def _variables(value: Any) -> Fields:
    if is_empty(value):
        return {}
    if not isinstance(variables := values.unpack_json(value, "chat_template_kwargs"), dict):
        raise InputError("chat_template_kwargs must be an object")
    return {name: x for name, x in variables.items() if x is not None}
