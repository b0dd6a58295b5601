"""The data set formats: the fields that each reads, and how it builds a row from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from engine.data import rows
from engine.data.formats import unused_fields as unused
from engine.data.formats.literals import parse_literal, parse_messages
from engine.data.formats.messages import Message, MessageReader, text_of
from engine.data.labels import read_classes, read_value, read_vote
from engine.data.rows import IGNORED_LABEL, Completion, Conversation, Pair, Text
from engine.data.values import Fields, checked_text, is_absent, is_empty, unpack_json
from engine.errors import InputError

LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")  # of TRL, transformers and verl
CHATS = ("messages", "conversations", "contents")  # of OpenAI, ShareGPT and Vertex
SIDES = ("chosen", "rejected")
MIN_PROMPT_CHARS = 8  # if it is one word; a shorter common prefix is coincidence
NO_COMMON_PROMPT = (
    "the row has no prompt, and chosen and rejected do not begin with the same one; "
    "data.columns gives a file's name for it"
)


def _text(fields: Fields, read: MessageReader) -> Text:
    if not (text := checked_text(fields["text"], "text")).strip():
        raise InputError("the row has nothing to train: its text is empty")
    return Text(text)


def _turns(value: Any, name: str, role: str, read: MessageReader) -> list[Message]:
    if type(value) not in (list, dict):
        value = {"role": role, "content": checked_text(value, name)}
    return read(value if isinstance(value, list) else [value], name)


def _prompt(fields: Fields) -> Any:
    """Return a row's prompt. An `input` is joined to it as Alpaca's is, unless it is in it."""
    prompt, more = parse_messages(fields.get("prompt")), fields.get("input")
    if prompt is None or is_empty(more):
        return prompt
    if type(prompt) in (list, dict):
        unused.require_redundant(fields, ["input"], prompt)
        return prompt
    prompt, more = checked_text(prompt, "prompt"), checked_text(more, "input")
    is_within = len(more) > unused.SHORT_TEXT and more.strip() in prompt
    return prompt if is_within or more == prompt else f"{prompt}\n\n{more}"


def _completion(fields: Fields, read: MessageReader, name: str = "completion") -> rows.Single:
    prompt, completion = _prompt(fields), fields.get(name)
    if type(prompt) in (list, dict):  # after a plain prompt, such a text may be the answer
        completion = parse_messages(completion)
    elif type(completion) not in (list, dict):
        answer = None if completion is None else checked_text(completion, name)
        return Completion(checked_text(prompt, "prompt"), answer)
    after = [] if completion is None else _turns(completion, name, "assistant", read)
    return _continued(_turns(prompt, "prompt", "user", read), after)


def _continued(prompt: list[Message], completion: list[Message]) -> Conversation:
    repeats_prompt = completion[: len(prompt)] == prompt
    return Conversation(completion if repeats_prompt else prompt + completion, len(prompt))


def _first_difference(a: Sequence[Any], b: Sequence[Any]) -> int:
    """Return the first index at which two sequences differ, or else the shorter one's last."""
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, max(min(len(a), len(b)) - 1, 0))


def _pair(fields: Fields, read: MessageReader) -> Pair:
    prompt, context = _prompt(fields), next((x for x in CHATS if not is_empty(fields.get(x))), None)
    is_text = not context and type(prompt) not in (list, dict)
    sides = [fields[x] if is_text and prompt else parse_messages(fields[x]) for x in SIDES]
    if is_text and not {list, dict} & set(map(type, sides)):
        if prompt is None:
            return _pair_of_texts(*(checked_text(fields[side], side) for side in SIDES))
        return Pair(*(_completion(fields, read, side) for side in SIDES))
    chosen, rejected = (_turns(sides[i], SIDES[i], "assistant", read) for i in (0, 1))
    earlier = read(parse_messages(fields[context]), context) if context else []
    if earlier and earlier[-1]["role"] == "assistant":
        is_answer = text_of(earlier[-1]) in map(text_of, (chosen[-1], rejected[-1]))
        earlier = earlier[: -1 if is_answer else None]
    are_answers = chosen[0]["role"] == "assistant"
    if type(prompt) in (list, dict) or (prompt is not None and are_answers and not earlier):
        before = _turns(prompt, "prompt", "user", read)
    elif earlier and are_answers:
        before = earlier
    else:  # beside whole conversations, the other fields only repeat a part of them
        before = chosen[: _first_difference(chosen, rejected)]
        if all(message["role"] != "user" for message in before):
            raise InputError(NO_COMMON_PROMPT)
    others = {x: fields.get(x) for x in ("prompt", "input") if type(prompt) not in (list, dict)}
    others |= {context: list(map(text_of, earlier))} if context else {}
    unused.require_redundant(others, others, [*before, *chosen])
    return Pair(_continued(before, chosen), _continued(before, rejected))


def _swift_pair(fields: Fields, read: MessageReader) -> Pair:
    """Return ms-swift's pair, in which the chosen answer is the last of the messages."""
    messages = unpack_json(parse_messages(fields["messages"]), "messages")
    if not Conversation(read(messages, "messages")).is_answered:
        raise InputError("the row has no chosen answer, and its messages do not end in one")
    return _pair({**fields, "prompt": messages[:-1], "chosen": messages[-1:]}, read)


def _pair_of_texts(chosen: str, rejected: str) -> Pair:
    """Build a pair with the texts' common prefix as prompt. It names speakers, so no template."""
    prompt = chosen[: _first_difference(chosen, rejected)].removesuffix(" ")
    if len(prompt.split()) < 2 and len(prompt) < MIN_PROMPT_CHARS:
        raise InputError(NO_COMMON_PROMPT)
    return Pair(Text(chosen, len(prompt)), Text(rejected, len(prompt)))


def _alpaca(fields: Fields, read: MessageReader) -> rows.Single:
    parts = [checked_text(fields.get(name, ""), name) for name in ("instruction", "input")]
    answer = checked_text(fields["output"], "output") if "output" in fields else None
    row = Completion("\n\n".join(filter(str.strip, parts)), answer, "\n\n")
    if not (history := unpack_json(fields.get("history"), "history")):
        return row
    if not isinstance(history, list) or any(type(x) is not list or len(x) != 2 for x in history):
        raise InputError("history must be a list of [question, answer] pairs")
    earlier = [turn for pair in history for turn in Completion(*pair).as_conversation().messages]
    return Conversation([*read(earlier, "history"), *row.as_conversation().messages])


def _per_token(fields: Fields, name: str, length: int | None, default: list[int]) -> list[int]:
    values = unpack_json(fields.get(name, default), name)
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise InputError(f"{name} must be a list of whole numbers")
    if length not in (None, len(values)):
        raise InputError(f"there are {length} input_ids but {len(values)} {name}")
    if "mask" in name and not set(values) <= {0, 1}:
        raise InputError(f"{name} must hold only 0 and 1")
    return values


def _token_row(fields: Fields, read: MessageReader) -> rows.TokenRow:
    if isinstance(fields.get("label"), list):
        raise InputError("the field 'label' would be ignored; did you mean 'labels'?")
    ids = _per_token(fields, "input_ids", None, [])
    labels = _per_token(fields, "labels", len(ids), ids)
    for index, (token, label) in enumerate(zip(ids, labels, strict=True)):
        if label not in (token, IGNORED_LABEL):
            problem = f"labels[{index}] is {label}; it must be input_ids[{index}] ({token})"
            raise InputError(f"{problem} or {IGNORED_LABEL}, as labels are not shifted")
    names = ("attention_mask", *LOSS_MASKS)
    real, *masks = (_per_token(fields, name, len(ids), [1] * len(ids)) for name in names)
    start = real.index(1) if 1 in real else 0
    kept = slice(start, start + sum(real))
    if not all(real[kept]):
        raise InputError("attention_mask has a gap; only padding at either end can be left out")
    trained = [x != IGNORED_LABEL and all(flags) for x, *flags in zip(labels, *masks, strict=True)]
    return rows.TokenRow(ids[kept], trained[kept])


class RowFormat(NamedTuple):
    """A data set format: the fields that it reads, and those that it must not silently drop."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Fields, MessageReader], rows.Row]
    content_fields: frozenset[str]  # each is an error unless it is read or redundant


CHAT_FIELDS = ("system", "tools", "functions", "chat_template_kwargs")
PROMPT_FIELDS = ("input", *CHAT_FIELDS)
ALPACA_FIELDS = ("history", *PROMPT_FIELDS)
PAIR_FIELDS = ("prompt", *CHATS, *PROMPT_FIELDS)
TOKEN_FIELDS = ("labels", "attention_mask", *LOSS_MASKS)

# The `content_fields` of each family of formats.
OF_TOKENS = frozenset(unused.MEDIA | unused.WEIGHTS | unused.TOKEN_DATA)
OF_MESSAGES = OF_TOKENS | unused.INSTRUCTIONS | unused.TOOLS | unused.CONTEXT | unused.REASONING
OF_PROMPT = OF_MESSAGES | unused.QUESTIONS | unused.CHOICES
OF_ALPACA = OF_PROMPT - {"prompt"}  # which is the instruction and the input in a template
OF_TEXT = (OF_PROMPT | unused.ANSWERS | unused.TURNS | unused.LABELS) - unused.MEDIA_URLS
OF_LABELED = frozenset(unused.WEIGHTS | unused.SECOND_TEXTS | unused.CONTEXT)
OF_RANKED = OF_LABELED | unused.LABELS | unused.NEGATIVES


def _chat(name: str) -> RowFormat:
    def build(fields: Fields, read: MessageReader) -> Conversation:
        return Conversation(read(parse_messages(fields[name]), name))

    return RowFormat(name, (name,), CHAT_FIELDS, build, OF_MESSAGES)


def _filled_text(value: Any, name: str) -> str:
    if not (text := checked_text(value, name)).strip():
        raise InputError(f"the row's {name} is empty")
    return text


def _with_label(read_label: Callable[[Any], str | list[str] | float | None]) -> RowFormat:
    def build(fields: Fields, read: MessageReader) -> rows.Labeled:
        second = checked_text(fields.get("text_pair", ""), "text_pair")
        text, label = _filled_text(fields["text"], "text"), read_label(fields.get("label"))
        return rows.Labeled(text, label, second if second.strip() else None)

    return RowFormat("text/label", ("text", "label"), ("text_pair",), build, OF_LABELED)


def _ranked(fields: Fields, read: MessageReader) -> rows.TextGroup:
    pair = (_filled_text(fields[name], name) for name in ("anchor", "positive"))
    negative = fields.get("negative", [])
    if isinstance(negative, str) and isinstance(parsed := parse_literal(negative), list):
        negative = parsed if all(isinstance(x, str) for x in parsed) else negative  # in a CSV cell
    listed = negative if isinstance(negative, list) else [negative]
    negatives = (checked_text(x, "negative") for x in listed if not is_absent(x))
    return rows.TextGroup((*pair, *filter(str.strip, negatives)))


def _scored(fields: Fields, read: MessageReader) -> rows.TextGroup:
    pair = tuple(_filled_text(fields[name], name) for name in ("text", "text_pair"))
    label = fields["label"]
    return rows.TextGroup(pair, float(label) if isinstance(label, bool) else read_value(label))


def _last_answer(row: rows.Row) -> rows.Single:
    """Return a row that is about its last answer alone, unless it says where its prompt ends."""
    assert isinstance(row, rows.Single)
    if not isinstance(row, Conversation):
        return row
    if not row.is_answered:
        raise InputError("the row's messages do not end in an answer")
    return replace(row, first_trained=row.first_trained or len(row.messages) - 1)


def _with_vote(answered: RowFormat) -> RowFormat:
    def build(fields: Fields, read: MessageReader) -> rows.Vote:
        return rows.Vote(_last_answer(answered.build(fields, read)), read_vote(fields["label"]))

    return answered._replace(required=(*answered.required, "label"), build=build)


def _to_score(format: RowFormat) -> RowFormat:
    is_pair = format.name == PAIR.name

    def build(fields: Fields, read: MessageReader) -> rows.Scored:
        if isinstance(row := format.build(fields, read), Pair):
            pair = Pair(_last_answer(row.chosen), _last_answer(row.rejected))
            margin = fields.get("margin")
            return rows.Scored(pair, 0.0 if is_empty(margin) else read_value(margin, "margin"))
        return rows.Scored(_last_answer(row))

    return format._replace(optional=(*format.optional, *["margin"] * is_pair), build=build)


ANSWERED = (
    *map(_chat, CHATS),
    RowFormat("prompt/completion", ("prompt", "completion"), PROMPT_FIELDS, _completion, OF_PROMPT),
    RowFormat("alpaca", ("instruction", "output"), ALPACA_FIELDS, _alpaca, OF_ALPACA),
)
UNANSWERED = (
    RowFormat("prompt", ("prompt",), PROMPT_FIELDS, _completion, OF_PROMPT),
    RowFormat("instruction", ("instruction",), ALPACA_FIELDS, _alpaca, OF_ALPACA),
)
NO_TEMPLATE = (
    RowFormat("text", ("text",), (), _text, OF_TEXT),
    RowFormat("input_ids", ("input_ids",), TOKEN_FIELDS, _token_row, OF_TOKENS),
)
PAIR = RowFormat("prompt/chosen/rejected", SIDES, PAIR_FIELDS, _pair, OF_PROMPT)
SWIFT_PAIR = PAIR._replace(required=("messages", "rejected"), build=_swift_pair)
CHOSEN = PAIR._replace(build=lambda fields, read: _pair(fields, read).chosen)
PROMPT_ANSWER = UNANSWERED[0]._replace(
    required=("prompt", "answer"), build=partial(_completion, name="answer")
)
UNLABELED = _with_label(lambda label: None)._replace(
    required=("text",), optional=("label", "text_pair")
)
RANKED = RowFormat("anchor/positive", ("anchor", "positive"), ("negative",), _ranked, OF_RANKED)
SCORED = RowFormat("text/text_pair/label", ("text", "text_pair", "label"), (), _scored, OF_LABELED)


class DatasetKind(Enum):
    """The purpose for which rows are read. Each lists its formats, and the first match is used."""

    EXAMPLES = (*ANSWERED, *NO_TEMPLATE)
    EVALUATION = (*ANSWERED, *NO_TEMPLATE, CHOSEN, PROMPT_ANSWER)
    GENERATION = (*ANSWERED, *NO_TEMPLATE, CHOSEN, *UNANSWERED)
    PROMPTS = (*ANSWERED, *UNANSWERED)
    PAIRS = (PAIR, SWIFT_PAIR)
    VOTES = tuple(map(_with_vote, ANSWERED))
    SCORED_PAIRS = tuple(map(_to_score, PAIRS))
    CLASSES = (_with_label(read_classes),)
    VALUES = (_with_label(read_value),)
    TEXTS = (UNLABELED,)
    TEXTS_OR_ANSWERS = (*map(_to_score, (*PAIRS, *ANSWERED)), UNLABELED)
    EMBEDDING = (RANKED, SCORED)

    @property
    def is_for_inference(self) -> bool:
        return self in (DatasetKind.GENERATION, DatasetKind.TEXTS, DatasetKind.TEXTS_OR_ANSWERS)

    @property
    def has_prompts(self) -> bool:
        return any("prompt" in (*format.required, *format.optional) for format in self.value)

    @property
    def needs_answer(self) -> bool:
        return not self.is_for_inference and self is not DatasetKind.PROMPTS


_ALL = [format for kind in DatasetKind for format in kind.value]
FORMATS = {format.name: format.name for format in _ALL}
FORMATS |= {"sharegpt": "conversations", "prompt_completion": "prompt/completion"}
FIELDS = tuple(dict.fromkeys(x for format in _ALL for x in format.required + format.optional))
