"""Recognising a row by its fields, and accounting for each of them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from engine.data import unread
from engine.data.dialects import FIELD_NAMES, WRAPPERS
from engine.data.messages import MessageReader, text_of
from engine.data.rows import (
    Completion,
    Conversation,
    Dialogue,
    Labelled,
    Pair,
    Prompt,
    Row,
    Single,
    Text,
    answered,
    contents_of,
    with_system,
)
from engine.data.shapes import CHAT_FIELDS, CHATS, FIELDS, FORMATS, PAIR, SIDES, Shape, Wanted
from engine.data.tools import read_tools
from engine.data.values import Fields, checked_text, field_name, is_absent, is_empty, unpacked
from engine.errors import InputError

PROMPT_NAMES = ("question", "instruction", "input", "query", "problem", *CHAT_FIELDS)
# What matters only where a row is trained on.
TRAINING_NAMES = unread.WEIGHTS | unread.ANSWERS | unread.THOUGHTS | unread.LABELS
_field_name = lru_cache(maxsize=1024)(field_name)


def _with_answer(row: Dialogue, fields: Fields) -> Dialogue:
    """From a field `answer`, as TRL's examples have it. Other kinds are for reward functions."""
    answer = fields.get("answer")
    is_text = isinstance(answer, str | int | float) and not isinstance(answer, bool)
    return answered(row, checked_text(answer, "answer")) if is_text else row


def _unwrapped(written: Fields) -> Fields:
    """Return a row's fields by their names, with those of a request that one of them encloses."""
    named = {_field_name(key): value for key, value in written.items()}
    if len(named) < len(written):
        raise InputError(f"two of these fields differ only in case or spaces: {', '.join(written)}")
    for name in named.keys() & WRAPPERS:
        if isinstance(request := named[name], dict) and request.keys() & CHATS:
            named = _unwrapped(named.pop(name)) | named
    return named


@dataclass
class Recogniser:
    """Turns a source's fields into rows, and keeps count of what it met."""

    # Our names to the file's; or a name of the file's to None, to ignore that field.
    columns: Mapping[str, str | None] = field(default_factory=dict)
    format: str | None = None
    system: str | None = None  # for conversations without their own
    wanted: Wanted = Wanted.EXAMPLES
    shapes: Counter[str] = field(default_factory=Counter)
    ignored: dict[str, None] = field(default_factory=dict)  # fields, in order
    variables: Fields | None = None  # of the chat template, that every row has set alike
    _shapes: dict[tuple[Any, ...], Shape] = field(default_factory=dict)  # the last, by its fields
    _used: set[str] = field(default_factory=set)

    @property
    def known_names(self) -> set[str]:
        return {*FIELDS, *(field_name(x or ours) for ours, x in self.columns.items())}

    @property
    def used(self) -> set[str]:
        """The keys of `columns` that took effect, and perhaps "system prompt"."""
        return self._used | {x for x in self.columns if field_name(x) in self._read.met}

    @cached_property
    def _read(self) -> MessageReader:
        return MessageReader({field_name(x) for x, theirs in self.columns.items() if not theirs})

    def __call__(self, written: Fields) -> Row:
        """A null field counts as absent, and case and spaces in names do not count."""
        named, mapped = self._renamed(_unwrapped(written))
        fields = {name: value for name, value in named.items() if not is_absent(value)}
        key = (*written, *fields, isinstance(fields.get("contents"), list))
        shape = self._shapes.get(key) or self._shape(named, mapped, written)
        self._shapes = {key: shape}
        row, read = shape.build(fields, self._read), (*shape.required, *shape.optional)
        self.shapes[shape.name] += 1
        self._used.update(mapped.intersection(read))
        if shape.name == PAIR.name and isinstance(getattr(row, "chosen", row), Text):
            self._require_no_prompt(named)
        if others := [name for name in fields if name not in read]:
            self._account_for(others, fields, shape, row)
        if self.wanted is Wanted.PROMPTS:
            return self._prompt(row, fields, {**written, **{x: named[x] for x in mapped}})
        if self.wanted is Wanted.QUESTIONS and isinstance(row, Dialogue):
            row = _with_answer(row, fields)
        if isinstance(row, Pair):
            return Pair(self._completed(row.chosen, fields), self._completed(row.rejected, fields))
        return row if isinstance(row, Labelled | Prompt) else self._completed(row, fields)

    def _renamed(self, named: Fields) -> tuple[Fields, set[str]]:
        """Return the fields under our names, and those of the names that `columns` gave."""
        mapped, ignored = {}, self._read.ignored
        if self.columns:
            theirs = {ours: _field_name(x) for ours, x in self.columns.items() if x}
            mapped = {ours: named[x] for ours, x in theirs.items() if x in named}
            self._read.met.update(named.keys() & ignored)
            taken = {*theirs, *theirs.values()} if mapped else set()
            taken.update(ignored)
            named = {name: x for name, x in named.items() if name not in taken} | mapped
        for name in sorted(named.keys() & FIELD_NAMES.keys()):
            if (ours := FIELD_NAMES[name]) in ignored:
                self._read.met.add(ours)
                del named[name]
            elif is_empty(named.get(ours)) and not is_empty(named[name]):
                named[ours] = named.pop(name)
        return named, set(mapped)

    def _shape(self, fields: Fields, mapped: set[str], written: Fields) -> Shape:
        """One that `columns` speaks of comes before the others."""
        shapes: list[Shape] = [
            x for x in self.wanted.value if x.name == FORMATS.get(self.format or "", x.name)
        ]
        if not shapes:
            usable = ", ".join(x.name for x in self.wanted.value)
            raise InputError(f"the format {self.format} is of no use here; expected {usable}")
        telling = mapped.difference(CHAT_FIELDS)
        shapes = [x for x in shapes if telling & {*x.required, *x.optional}] or shapes
        if not isinstance(fields.get("contents"), list):  # which is also a common name for a text
            shapes = [x for x in shapes if x.name != "contents"] or shapes
        if not fields.keys().isdisjoint(SIDES) and not telling:  # messages are then their prompt
            shapes.sort(key=lambda x: x.name != PAIR.name or fields.keys().isdisjoint(CHATS))
        for shape in shapes:
            required = shape.required
            nulls = [self.columns.get(key) or key for key in required if is_absent(fields.get(key))]
            if not nulls:
                return shape
            is_partial = len(nulls) < len(required) and fields.keys() >= set(required)
            if is_partial and self.wanted.needs_answer:
                raise InputError(f"the row has nothing to train: {nulls[0]} is null")
        wanted = [" and ".join(shape.required) for shape in shapes]
        found = ", ".join(key + " (null)" * is_absent(value) for key, value in written.items())
        advice = "data.columns gives a file's names for them"
        if "chosen" in fields and self.wanted is Wanted.EXAMPLES:
            advice = "set task: dpo; or, to train on the preferred answers alone, "
            advice += "set data.columns to {completion: chosen}"
        elif written and all(isinstance(value, dict | list) for value in written.values()):
            advice += ", and each row must be an object of its own, as in pandas' orient='records'"
        raise InputError(
            f"expected the fields {', or '.join(wanted)}; found {found or 'none'}; {advice}"
        )

    def _account_for(self, others: list[str], fields: Fields, shape: Shape, row: Row) -> None:
        """Note the fields that the shape does not read, and refuse any that is not metadata."""
        names = shape.meaningful
        if self.wanted is Wanted.PROMPTS:  # a reward function may read any field, even ignored
            names -= TRAINING_NAMES | unread.QUESTIONS
        elif len(self.ignored) < 16:
            self.ignored |= dict.fromkeys(others)
        if self.wanted in (Wanted.MEASURES, Wanted.QUESTIONS, Wanted.TEXTS):
            names -= TRAINING_NAMES
        if self.wanted.needs_answer and isinstance(row, Dialogue):
            unread.require_approved(fields)
            if isinstance(row, Conversation) and not row.is_answered:
                unread.require_unneeded(fields, sorted({*unread.ANSWERS, "chosen"} & {*others}), ())
        if self.format != "text" and (needed := [x for x in others if x in names]):
            has_room = "input" in shape.optional and is_empty(fields.get("input"))
            takes_input = has_room and isinstance(
                fields.get("prompt", fields.get("instruction")), str
            )
            unread.require_unneeded(fields, needed, contents_of(row), takes_input)

    def _require_no_prompt(self, fields: Fields) -> None:
        """Refuse a pair of texts whose prompt is elsewhere, and not what they begin with."""
        if "prompt" in fields:
            raise InputError(f"the row's {self.columns.get('prompt') or 'prompt'} is null")
        if name := next((x for x in PROMPT_NAMES if fields.get(x)), None):
            advice = "data.columns gives a file's name for it"
            raise InputError(f"the row has no prompt, and its {name} would be left out; {advice}")

    def _prompt(self, row: Row, fields: Fields, columns: Fields) -> Prompt:
        """A reward function is given the prompt as a string, if that is how it was written."""
        assert isinstance(row, Dialogue)
        if isinstance(row, Completion):
            prompt: object = row.prompt
        else:
            prompt = row.messages[: -1 if row.is_answered else None]
        completed = self._completed(_with_answer(row, fields), fields)
        assert isinstance(completed, Dialogue)
        return Prompt(completed, {**columns, "prompt": prompt})

    def _completed(self, row: Single, fields: Fields) -> Single:
        """Return a row with the tools, template variables and system prompt that go with it."""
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
            row = with_system(row, own)
            unread.require_unneeded({"system": own}, ["system"], row.messages[0])
        elif self.system is not None and (changed := with_system(row, self.system)) is not row:
            self._used.add("system prompt")
            return changed
        return row

    def _system_prompt(self, value: Any) -> str:
        """Return the text of a row's `system`: a string, a list of parts or a message."""
        if not isinstance(value, list | dict) or not value:
            return checked_text(value or "", "system")
        message = value if isinstance(value, dict) else {"content": value}
        return text_of(self._read([{**message, "role": "system"}], "system")[0])


def _variables(value: Any) -> Fields:
    if is_empty(value):
        return {}
    if not isinstance(variables := unpacked(value, "chat_template_kwargs"), dict):
        raise InputError("chat_template_kwargs must be an object")
    return {name: x for name, x in variables.items() if x is not None}
