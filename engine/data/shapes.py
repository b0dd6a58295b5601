"""The sets of fields that a row may have, and the row that each makes."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from engine.data.labels import read_classes, read_value
from engine.data.messages import Message, checked_text, read_messages, unpacked
from engine.data.records import Fields
from engine.data.rows import (
    IGNORED_LABEL,
    Completion,
    Conversation,
    Labelled,
    Pair,
    Row,
    Single,
    Text,
    TokenRow,
)
from engine.errors import InputError

LOSS_MASKS = ("completion_mask", "assistant_masks")  # as TRL and transformers name them
SIDES = ("chosen", "rejected")
LEAST_PROMPT = 8  # characters, without a space; a shorter common beginning is chance
NO_COMMON_PROMPT = (
    "the row has no prompt, and chosen and rejected do not begin with the same one; "
    "data.columns gives a file's name for it"
)


def _text(fields: Fields) -> Text:
    if not (text := checked_text(fields["text"], "text")).strip():
        raise InputError("the row has nothing to train: its text is empty")
    return Text(text)


def _turns(value: Any, name: str, role: str) -> list[Message]:
    if not isinstance(value, list | dict):
        value = {"role": role, "content": checked_text(value, name)}
    return read_messages(value if isinstance(value, list) else [value], name)


def _prompted(fields: Fields, name: str = "completion") -> Single:
    prompt, completion = fields["prompt"], fields.get(name)
    if not isinstance(prompt, list) and not isinstance(completion, list):
        answer = None if completion is None else checked_text(completion, name)
        return Completion(checked_text(prompt, "prompt"), answer)
    before = _turns(prompt, "prompt", "user")
    after = [] if completion is None else _turns(completion, name, "assistant")
    repeats_prompt = after[: len(before)] == before
    return Conversation(after if repeats_prompt else before + after, first_trained=len(before))


def _parting(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Where they first differ, or else the shorter one's last place."""
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, max(min(len(a), len(b)) - 1, 0))


def _pair(fields: Fields) -> Pair:
    prompt = fields.get("prompt")
    if not any(isinstance(fields[side], list | dict) for side in SIDES):
        if prompt is None:
            return _pair_of_texts(*(checked_text(fields[side], side) for side in SIDES))
        return Pair(*(_prompted(fields, side) for side in SIDES))
    chosen, rejected = (_turns(fields[side], side, "assistant") for side in SIDES)
    # Beside whole conversations, a prompt that is a string only repeats a part of them.
    if isinstance(prompt, list) or (prompt is not None and chosen[0]["role"] == "assistant"):
        turns = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        return Pair(*(_prompted(turns, side) for side in SIDES))
    common = _parting(chosen, rejected)
    if all(message["role"] != "user" for message in chosen[:common]):
        raise InputError(NO_COMMON_PROMPT)
    return Pair(Conversation(chosen, common), Conversation(rejected, common))


def _pair_of_texts(chosen: str, rejected: str) -> Pair:
    """Their common beginning is the prompt. It has its speakers in it, so it gets no template."""
    prompt = chosen[: _parting(chosen, rejected)].removesuffix(" ")
    if len(prompt.split()) < 2 and len(prompt) < LEAST_PROMPT:
        raise InputError(NO_COMMON_PROMPT)
    return Pair(Text(chosen, len(prompt)), Text(rejected, len(prompt)))


def _labelled(read: Callable[[Any], str | list[str] | float | None]) -> Callable[[Fields], Row]:
    def build(fields: Fields) -> Labelled:
        if not (text := checked_text(fields["text"], "text")).strip():
            raise InputError("the row's text is empty")
        return Labelled(text, read(fields.get("label")))

    return build


def _alpaca(fields: Fields) -> Single:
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
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Fields], Row]


def _chat(name: str) -> Shape:
    return Shape(
        name, (name,), CHAT_FIELDS, lambda row: Conversation(read_messages(row[name], name))
    )


CHAT_FIELDS = ("system", "tools", "functions")
ALPACA_FIELDS = ("input", "history", *CHAT_FIELDS)
ANSWERED = (
    _chat("messages"),
    _chat("conversations"),
    Shape("prompt/completion", ("prompt", "completion"), CHAT_FIELDS, _prompted),
    Shape("alpaca", ("instruction", "output"), ALPACA_FIELDS, _alpaca),
)
UNANSWERED = (
    Shape("prompt", ("prompt",), CHAT_FIELDS, _prompted),
    Shape("instruction", ("instruction",), ALPACA_FIELDS, _alpaca),
)
WHOLE = (
    Shape("text", ("text",), (), _text),
    Shape("input_ids", ("input_ids",), ("labels", "attention_mask", *LOSS_MASKS), _token_row),
)
PAIR = Shape("prompt/chosen/rejected", SIDES, ("prompt", *CHAT_FIELDS), _pair)
REWARDED = Shape("prompt", ("prompt", "answer"), CHAT_FIELDS, lambda x: _prompted(x, "answer"))
CHOSEN = PAIR._replace(build=lambda fields: _pair(fields).chosen)


class Wanted(Enum):
    """What rows are read for: the shapes that serve, of which the first that matches wins."""

    EXAMPLES = (*ANSWERED, *WHOLE)
    MEASURES = (*ANSWERED, *WHOLE, CHOSEN, REWARDED)
    QUESTIONS = (*ANSWERED, *WHOLE, CHOSEN, *UNANSWERED)
    PROMPTS = (*ANSWERED, *UNANSWERED)
    PAIRS = (PAIR,)
    CLASSES = (Shape("text/label", ("text", "label"), (), _labelled(read_classes)),)
    VALUES = (Shape("text/label", ("text", "label"), (), _labelled(read_value)),)
    TEXTS = (Shape("text/label", ("text",), ("label",), _labelled(lambda label: None)),)

    @property
    def needs_answer(self) -> bool:
        return self not in (Wanted.QUESTIONS, Wanted.PROMPTS, Wanted.TEXTS)


_SHAPES = [shape for wanted in Wanted for shape in wanted.value]
FORMATS = {shape.name: shape.name for shape in _SHAPES}
FORMATS |= {"sharegpt": "conversations", "prompt_completion": "prompt/completion"}
FIELDS = tuple(dict.fromkeys(x for shape in _SHAPES for x in shape.required + shape.optional))
