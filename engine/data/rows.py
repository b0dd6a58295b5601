"""Reading JSON Lines, and recognising each row by its fields."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from engine.errors import InputError, suggestion
from engine.formats.files import read_lines

T = TypeVar("T")
Message: TypeAlias = Mapping[str, Any]

ROLES = ("system", "user", "assistant")
IGNORED_LABEL = -100
ERRORS_SHOWN = 20
LOSS_MASKS = ("completion_mask", "assistant_masks")  # as TRL and transformers name them


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    first_trained: int = 0  # assistant turns before this message belong to the prompt


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str | None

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


def read_rows(path: Path, convert: Callable[[dict[str, Any]], T]) -> dict[int, T]:
    """`convert` of every row, by line. If any is bad, raises one error that lists them."""
    results: dict[int, T] = {}
    problems: list[tuple[int, str]] = []
    for line, text in _lines(path):
        try:
            results[line] = convert(_parse(text))
        except InputError as error:
            problems.append((line, error.message))
    if problems:
        (line, message), *others = problems[:ERRORS_SHOWN]
        message += "".join(f"\n  line {number}: {problem}" for number, problem in others)
        if len(problems) > ERRORS_SHOWN:
            message += f"\n  and {len(problems) - ERRORS_SHOWN:,} more bad rows"
        raise InputError(message, path, line)
    if not results:
        raise InputError("the file has no rows", path)
    return results


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    for count, (number, line) in enumerate(lines):
        if count == 0 and not line.lstrip().startswith("{"):
            raise InputError("expected JSON Lines: one JSON object on each line", path, number)
        yield number, line.rstrip("\n")


def _parse(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError("the row is nested too deeply, or holds too long a number") from None
    if not isinstance(fields, dict):
        raise InputError("a row must be a JSON object")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InputError(f"the field '{key}' appears twice")
        fields[key] = value
    return fields


def recognise(fields: Mapping[str, Any]) -> tuple[str, Row]:
    """The name of the first shape that fits, and the row. A null field counts as absent."""
    fields = {key: value for key, value in fields.items() if value is not None}
    if fields.get("tools"):
        raise InputError("rows with tools are not supported")
    if fields.get("label") is False:
        raise InputError("label: false marks a bad answer, which fine-tuning would teach")
    shape, row = _first_shape(fields)
    if fields.get("system") and isinstance(row, Conversation | Completion):
        row = with_system(row, checked_text(fields["system"], "system"))
    return shape, row


def _first_shape(fields: Mapping[str, Any]) -> tuple[str, Row]:
    if "messages" in fields:
        return "messages", Conversation(_messages(fields["messages"], "messages"))
    if "prompt" in fields and "completion" in fields:
        return "prompt/completion", _prompted(fields["prompt"], fields["completion"])
    if "text" in fields:
        return "text", _text(fields["text"])
    if "input_ids" in fields:
        return "input_ids", _token_row(fields)
    if "prompt" in fields:
        return "prompt", _prompted(fields["prompt"], None)
    found = ", ".join(fields) or "none"
    raise InputError(
        f"expected the fields messages, prompt and completion, text, or input_ids; found {found}"
    )


def with_system(row: Row, system: str) -> Conversation:
    """The row with this system prompt, unless it has its own."""
    if isinstance(row, Text | TokenRow):
        raise InputError("a system prompt cannot be added to text or input_ids")
    chat = row.as_conversation() if isinstance(row, Completion) else row
    if chat.messages[0]["role"] == "system":
        return chat
    return Conversation(
        [{"role": "system", "content": system}, *chat.messages], chat.first_trained + 1
    )


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} must be a string, not {json.dumps(value)[:40]}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} holds a broken character, at offset {error.start}") from None
    return value


def _text(value: Any) -> Text:
    if not checked_text(value, "text").strip():
        raise InputError("the row has nothing to train: its text is empty")
    return Text(value)


def _messages(value: Any, name: str) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise InputError(f"{name} must be a list of objects with a role and a content")
    for number, message in enumerate(value):
        place = f"{name}[{number}]"
        if not isinstance(message, dict) or "role" not in message:
            raise InputError(f"{place} must be an object with a role and a content")
        if message.get("tool_calls") or message.get("function_call"):
            raise InputError(f"{place} calls a tool, which is not supported")
        if (role := checked_text(message["role"], f"{place}.role")) not in ROLES:
            raise InputError(
                f"{place} has the unknown role '{role}'; {suggestion(role.lower(), ROLES)}"
            )
        for key in ("weight", "train"):
            if message.get(key) not in (None, role == "assistant"):
                raise InputError(f"{place}.{key} is not supported: answers are trained, and alike")
        if "content" not in message:
            raise InputError(f"{place}.content is missing; found {', '.join(message)}")
        checked_text(message["content"], f"{place}.content")
    return value


def _prompted(prompt: Any, completion: Any) -> Row:
    if isinstance(prompt, list):
        before = _messages(prompt, "prompt")
        after = [] if completion is None else _messages(completion, "completion")
        return Conversation(before + after, first_trained=len(before))
    answer = None if completion is None else checked_text(completion, "completion")
    return Completion(checked_text(prompt, "prompt"), answer)


def _per_token(fields: Mapping[str, Any], name: str, default: list[int]) -> list[int]:
    values = fields.get(name, default)
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise InputError(f"{name} must be a list of whole numbers")
    if len(values) != len(fields["input_ids"]):
        raise InputError(f"there are {len(fields['input_ids'])} input_ids but {len(values)} {name}")
    if "mask" in name and not set(values) <= {0, 1}:
        raise InputError(f"{name} must hold only 0 and 1")
    return values


def _token_row(fields: Mapping[str, Any]) -> TokenRow:
    if isinstance(fields.get("label"), list):
        raise InputError("the field 'label' would be ignored; did you mean 'labels'?")
    ids = _per_token(fields, "input_ids", [])
    labels = _per_token(fields, "labels", ids)
    for index, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, IGNORED_LABEL):
            raise InputError(
                f"labels[{index}] is {label}; it must be input_ids[{index}] ({token}) or "
                f"{IGNORED_LABEL}, as labels are not shifted"
            )
    real, *masks = (_per_token(fields, x, [1] * len(ids)) for x in ("attention_mask", *LOSS_MASKS))
    start = real.index(1) if 1 in real else 0
    kept = slice(start, start + sum(real))
    if not all(real[kept]):
        raise InputError("attention_mask has a gap; only padding at either end can be left out")
    trained = [x != IGNORED_LABEL and all(flags) for x, *flags in zip(labels, *masks, strict=True)]
    return TokenRow(ids[kept], trained[kept])
