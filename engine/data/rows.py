"""Recognising a row by its fields."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from engine.data.messages import Message, checked_text, read_messages, read_tools, unpacked
from engine.data.records import Fields
from engine.data.tables import field_name
from engine.errors import InputError

IGNORED_LABEL = -100
LOSS_MASKS = ("completion_mask", "assistant_masks")  # as TRL and transformers name them


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    first_trained: int = 0  # assistant turns before this message belong to the prompt
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str | None
    joint: str = ""  # between the two, where no template separates them

    def as_conversation(self) -> Conversation:
        turns = {"user": self.prompt, "assistant": self.completion}
        return Conversation(
            [{"role": role, "content": text} for role, text in turns.items() if text is not None]
        )


@dataclass(frozen=True)
class TokenRow:
    ids: list[int]
    trained: list[bool]


@dataclass(frozen=True)
class Text:
    text: str


Row: TypeAlias = Conversation | Completion | Text | TokenRow


def with_system(row: Row, system: str) -> Conversation:
    """The row with this system prompt, unless it has its own."""
    if isinstance(row, Text | TokenRow):
        raise InputError("a system prompt cannot be added to text or input_ids")
    chat = row.as_conversation() if isinstance(row, Completion) else row
    if chat.messages[0]["role"] == "system":
        return chat
    messages = [{"role": "system", "content": system}, *chat.messages]
    return Conversation(messages, chat.first_trained + 1, chat.tools)


def _text(fields: Fields) -> Text:
    if not (text := checked_text(fields["text"], "text")).strip():
        raise InputError("the row has nothing to train: its text is empty")
    return Text(text)


def _prompted(fields: Fields) -> Row:
    prompt, completion = fields["prompt"], fields.get("completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        answer = None if completion is None else checked_text(completion, "completion")
        return Completion(checked_text(prompt, "prompt"), answer)

    def turns(value: Any, name: str, role: str) -> list[Message]:
        is_list = isinstance(value, list)
        return read_messages(value if is_list else [{"role": role, "content": value}], name)

    before = turns(prompt, "prompt", "user")
    after = [] if completion is None else turns(completion, "completion", "assistant")
    repeats_prompt = after[: len(before)] == before
    return Conversation(after if repeats_prompt else before + after, first_trained=len(before))


def _alpaca(fields: Fields) -> Row:
    parts = [checked_text(fields.get(name, ""), name) for name in ("instruction", "input")]
    answer = checked_text(fields["output"], "output") if "output" in fields else None
    row = Completion("\n\n".join(filter(str.strip, parts)), answer, "\n\n")
    if not (history := unpacked(fields.get("history"), "history")):
        return row
    if not isinstance(history, list) or not all(
        isinstance(x, list) and len(x) == 2 for x in history
    ):
        raise InputError("history must be a list of [question, answer] pairs")
    earlier = [turn for pair in history for turn in Completion(*pair).as_conversation().messages]
    return Conversation([*read_messages(earlier, "history"), *row.as_conversation().messages])


def _per_token(fields: Fields, name: str, length: int | None, default: list[int]) -> list[int]:
    values = unpacked(fields.get(name, default), name)
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise InputError(f"{name} must be a list of whole numbers")
    if length not in (None, len(values)):
        raise InputError(f"there are {length} input_ids but {len(values)} {name}")
    if "mask" in name and not set(values) <= {0, 1}:
        raise InputError(f"{name} must hold only 0 and 1")
    return values


def _token_row(fields: Fields) -> TokenRow:
    if isinstance(fields.get("label"), list):
        raise InputError("the field 'label' would be ignored; did you mean 'labels'?")
    ids = _per_token(fields, "input_ids", None, [])
    labels = _per_token(fields, "labels", len(ids), ids)
    for index, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, IGNORED_LABEL):
            raise InputError(
                f"labels[{index}] is {label}; it must be input_ids[{index}] ({token}) or "
                f"{IGNORED_LABEL}, as labels are not shifted"
            )
    names = ("attention_mask", *LOSS_MASKS)
    real, *masks = (_per_token(fields, name, len(ids), [1] * len(ids)) for name in names)
    start = real.index(1) if 1 in real else 0
    kept = slice(start, start + sum(real))
    if not all(real[kept]):
        raise InputError("attention_mask has a gap; only padding at either end can be left out")
    trained = [x != IGNORED_LABEL and all(flags) for x, *flags in zip(labels, *masks, strict=True)]
    return TokenRow(ids[kept], trained[kept])


class Shape(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Fields], Row]
    has_answer: bool = True


def _chat(name: str) -> Shape:
    return Shape((name,), CHAT_FIELDS, lambda row: Conversation(read_messages(row[name], name)))


CHAT_FIELDS = ("system", "tools", "functions")
SHAPES = {
    "messages": _chat("messages"),
    "conversations": _chat("conversations"),
    "prompt/completion": Shape(("prompt", "completion"), CHAT_FIELDS, _prompted),
    "alpaca": Shape(("instruction", "output"), ("input", "history", *CHAT_FIELDS), _alpaca),
    "text": Shape(("text",), (), _text),
    "input_ids": Shape(("input_ids",), ("labels", "attention_mask", *LOSS_MASKS), _token_row),
    "prompt": Shape(("prompt",), CHAT_FIELDS, _prompted, has_answer=False),
    "instruction": Shape(("instruction",), ("input", "history", *CHAT_FIELDS), _alpaca, False),
}
FORMATS = {name: name for name, shape in SHAPES.items() if shape.has_answer}
FORMATS |= {"sharegpt": "conversations", "prompt_completion": "prompt/completion"}
FIELDS = tuple(
    dict.fromkeys(x for shape in SHAPES.values() for x in shape.required + shape.optional)
)

_field_name = lru_cache(maxsize=1024)(field_name)


@dataclass
class Recogniser:
    """Turns a source's fields into rows, and keeps count of what it met."""

    columns: Mapping[str, str] = field(default_factory=dict)  # our names to the file's
    format: str | None = None
    system: str | None = None  # for conversations without their own
    needs_answer: bool = True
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
        name = self._shape(named, mapped, written)
        required, optional, build, _ = SHAPES[name]
        row = build(fields)
        self.shapes[name] += 1
        self.used |= {*required, *optional} & mapped.keys()
        if len(self.ignored) < 16:
            self.ignored |= dict.fromkeys(x for x in fields if x not in required + optional)
        return self._completed(row, fields) if isinstance(row, Conversation | Completion) else row

    def _shape(self, fields: Fields, mapped: Mapping[str, str], written: Fields) -> str:
        """One that `columns` speaks of comes before the others."""
        names = [FORMATS[self.format]] if self.format else list(SHAPES)
        names = [x for x in names if SHAPES[x].has_answer or not self.needs_answer]
        names = [x for x in names if mapped.keys() & SHAPES[x].required] or names
        for name in names:
            required = SHAPES[name].required
            nulls = [self.columns.get(key, key) for key in required if fields.get(key) is None]
            if not nulls:
                return name
            if self.needs_answer and len(nulls) < len(required) and fields.keys() >= set(required):
                raise InputError(f"the row has nothing to train: {nulls[0]} is null")
        wanted = [" and ".join(SHAPES[name].required) for name in names]
        found = ", ".join(key + " (null)" * (value is None) for key, value in written.items())
        advice = "data.columns gives a file's names for them"
        if "chosen" in fields:
            advice = "to train on the preferred answers, set data.columns to {completion: chosen}"
        elif written and all(isinstance(value, dict | list) for value in written.values()):
            advice += ", and each row must be an object of its own, as in pandas' orient='records'"
        raise InputError(
            f"expected the fields {', or '.join(wanted)}; found {found or 'none'}; {advice}"
        )

    def _completed(self, row: Conversation | Completion, fields: Fields) -> Row:
        if str(fields.get("label")).lower() in ("false", "0"):
            raise InputError("label: false marks a bad answer, which fine-tuning would teach")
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
