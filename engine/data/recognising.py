"""Recognising a row by its fields."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from engine.data.messages import checked_text, read_tools
from engine.data.records import Fields
from engine.data.rows import (
    Completion,
    Dialogue,
    Labelled,
    Pair,
    Prompt,
    Row,
    Single,
    Text,
    answered,
    with_system,
)
from engine.data.shapes import CHAT_FIELDS, FIELDS, FORMATS, PAIR, Shape, Wanted
from engine.data.tables import field_name
from engine.errors import InputError

PROMPT_NAMES = ("question", "instruction", "input", "query", "problem", *CHAT_FIELDS)
_field_name = lru_cache(maxsize=1024)(field_name)


def _with_answer(row: Dialogue, fields: Fields) -> Dialogue:
    """From a field `answer`, as TRL's examples have it. Other kinds are for reward functions."""
    answer = fields.get("answer")
    is_text = isinstance(answer, str | int | float) and not isinstance(answer, bool)
    return answered(row, checked_text(answer, "answer")) if is_text else row


@dataclass
class Recogniser:
    """Turns a source's fields into rows, and keeps count of what it met."""

    columns: Mapping[str, str] = field(default_factory=dict)  # our names to the file's
    format: str | None = None
    system: str | None = None  # for conversations without their own
    wanted: Wanted = Wanted.EXAMPLES
    shapes: Counter[str] = field(default_factory=Counter)
    used: set[str] = field(default_factory=set)  # of `columns`, and "system prompt"
    ignored: dict[str, None] = field(default_factory=dict)  # fields, in order

    @property
    def known_names(self) -> set[str]:
        return {*FIELDS, *map(field_name, self.columns.values())}

    def __call__(self, written: Fields) -> Row:
        """A null field counts as absent, and case and spaces in names do not count."""
        named = {_field_name(key): value for key, value in written.items()}
        if len(named) < len(written):
            raise InputError(
                f"two of these fields differ only in case or spaces: {', '.join(written)}"
            )
        mapped = {
            ours: x for ours, theirs in self.columns.items() if (x := _field_name(theirs)) in named
        }
        if mapped:
            taken = {*self.columns, *mapped.values()}
            others = {name: value for name, value in named.items() if name not in taken}
            named = others | {ours: named[theirs] for ours, theirs in mapped.items()}
        fields = {name: value for name, value in named.items() if value is not None}
        name, required, optional, build = self._shape(named, mapped, written)
        row = build(fields)
        self.shapes[name] += 1
        self.used |= {*required, *optional} & mapped.keys()
        if self.wanted is Wanted.PROMPTS:  # a reward function may read any field
            return self._prompt(row, fields, {**written, **{x: named[x] for x in mapped}})
        if len(self.ignored) < 16:
            self.ignored |= dict.fromkeys(x for x in fields if x not in required + optional)
        if isinstance(row, Dialogue) and str(fields.get("label")).lower() in ("false", "0"):
            raise InputError("label: false marks a bad answer, which fine-tuning would teach")
        if name == PAIR.name and isinstance(getattr(row, "chosen", row), Text):
            self._require_no_prompt(named)
        if self.wanted is Wanted.QUESTIONS and isinstance(row, Dialogue):
            row = _with_answer(row, fields)
        if isinstance(row, Pair):
            return Pair(self._completed(row.chosen, fields), self._completed(row.rejected, fields))
        return row if isinstance(row, Labelled | Prompt) else self._completed(row, fields)

    def _shape(self, fields: Fields, mapped: Mapping[str, str], written: Fields) -> Shape:
        """One that `columns` speaks of comes before the others."""
        shapes: list[Shape] = [
            x for x in self.wanted.value if x.name == FORMATS.get(self.format or "", x.name)
        ]
        if not shapes:
            usable = ", ".join(x.name for x in self.wanted.value)
            raise InputError(f"the format {self.format} is of no use here; expected {usable}")
        telling = mapped.keys() - CHAT_FIELDS
        shapes = [x for x in shapes if telling & {*x.required, *x.optional}] or shapes
        for shape in shapes:
            required = shape.required
            nulls = [self.columns.get(key, key) for key in required if fields.get(key) is None]
            if not nulls:
                return shape
            is_partial = len(nulls) < len(required) and fields.keys() >= set(required)
            if is_partial and self.wanted.needs_answer:
                raise InputError(f"the row has nothing to train: {nulls[0]} is null")
        wanted = [" and ".join(shape.required) for shape in shapes]
        found = ", ".join(key + " (null)" * (value is None) for key, value in written.items())
        advice = "data.columns gives a file's names for them"
        if "chosen" in fields and self.wanted is Wanted.EXAMPLES:
            advice = "set task: dpo; or, to train on the preferred answers alone, "
            advice += "set data.columns to {completion: chosen}"
        elif written and all(isinstance(value, dict | list) for value in written.values()):
            advice += ", and each row must be an object of its own, as in pandas' orient='records'"
        raise InputError(
            f"expected the fields {', or '.join(wanted)}; found {found or 'none'}; {advice}"
        )

    def _require_no_prompt(self, fields: Fields) -> None:
        """Or the letters that two answers happen to begin with would be taken for one."""
        if "prompt" in fields:
            raise InputError(f"the row's {self.columns.get('prompt', 'prompt')} is null")
        if name := next((x for x in PROMPT_NAMES if fields.get(x)), None):
            advice = "data.columns gives a file's name for it"
            raise InputError(f"the row has no prompt, and its {name} would be left out; {advice}")

    def _prompt(self, row: Row, fields: Fields, columns: Fields) -> Prompt:
        """A reward function is given the prompt as a string, if that is how it was written."""
        assert isinstance(row, Dialogue)
        if isinstance(row, Completion):
            prompt: object = row.prompt
        else:
            prompt = row.messages[: -1 if row.messages[-1]["role"] == "assistant" else None]
        completed = self._completed(_with_answer(row, fields), fields)
        assert isinstance(completed, Dialogue)
        return Prompt(completed, {**columns, "prompt": prompt})

    def _completed(self, row: Single, fields: Fields) -> Single:
        if not isinstance(row, Dialogue):
            return row
        if tools := read_tools(fields.get("tools") or fields.get("functions")):
            row = replace(
                row.as_conversation() if isinstance(row, Completion) else row, tools=tools
            )
        if own := checked_text(fields.get("system", ""), "system"):
            return with_system(row, own)
        if self.system is None:
            return row
        self.used.add("system prompt")
        return with_system(row, self.system)
