"""The types of a parsed row, before it is tokenized."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from engine.data.formats.masks import TRAIN
from engine.data.formats.messages import Message
from engine.errors import InputError

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Conversation:
    """A list of chat messages, with its tools and template variables."""

    messages: list[Message]
    first_trained: int = 0  # assistant turns before this message belong to the prompt
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template

    @property
    def is_answered(self) -> bool:
        """Whether the last message is an answer, rather than a question or a prefill."""
        return self.messages[-1]["role"] == "assistant" and len(self.messages) > self.first_trained


@dataclass(frozen=True)
class Completion:
    """A prompt and its completion as plain strings. A prompt to be answered has no completion."""

    prompt: str
    completion: str | None
    separator: str = ""  # between the two, where no template separates them

    def as_conversation(self) -> Conversation:
        turns = {"user": self.prompt, "assistant": self.completion}
        return Conversation([{"role": k, "content": x} for k, x in turns.items() if x is not None])


@dataclass(frozen=True)
class TokenRow:
    """A row that comes already tokenized, with its loss mask."""

    ids: list[int]
    loss_mask: list[bool]


@dataclass(frozen=True)
class Text:
    """A plain text that gets no chat template."""

    text: str
    prompt_length: int = 0  # in characters, which are not trained


Dialogue: TypeAlias = Conversation | Completion
Single: TypeAlias = Dialogue | Text | TokenRow


@dataclass(frozen=True)
class Pair:
    """A preference pair: one prompt with a chosen and a rejected answer."""

    chosen: Single
    rejected: Single


@dataclass(frozen=True)
class Vote:
    """A prompt with an answer that is voted good or bad."""

    row: Single
    is_good: bool


@dataclass(frozen=True)
class Scored:
    """A prompt and its answer for a reward model to score, or a preference pair with its margin."""

    row: Single | Pair
    margin: float = 0.0


@dataclass(frozen=True)
class Labeled:
    """A text, or a pair of texts, with its class, classes or regression value."""

    text: str
    label: str | list[str] | float | None  # None: it is to be predicted
    text_pair: str | None = None


@dataclass(frozen=True)
class TextGroup:
    """Texts that are each embedded: an anchor, its positive and any negatives, or a scored pair."""

    texts: tuple[str, ...]
    score: float | None = None


@dataclass(frozen=True)
class Prompt:
    """A prompt for the model to answer, with the columns that reward functions receive."""

    row: Dialogue
    columns: Mapping[str, Any]


Row: TypeAlias = Single | Pair | Vote | Scored | Labeled | TextGroup | Prompt


def contents_of(row: Row) -> list[Any]:
    """Return the texts and messages that a row is made of."""
    match row:
        case Conversation(messages, _, tools):
            return [*messages, tools]
        case Completion(prompt, completion):
            return [prompt, completion]
        case Text(text):
            return [text]
        case Labeled(text, _, text_pair):
            return [text, text_pair]
        case TextGroup(texts):
            return list(texts)
        case Pair(chosen, rejected):
            return contents_of(chosen) + contents_of(rejected)
        case Vote(inner) | Scored(inner):
            return contents_of(inner)
    return []


def with_each_answer(row: Row, change: Callable[[Single], Single]) -> Row:
    """Return the row after a change to each of the texts or conversations that it answers in."""
    match row:
        case Pair(chosen, rejected):
            return Pair(change(chosen), change(rejected))
        case Vote(inner) | Scored(inner):
            return replace(row, row=with_each_answer(inner, change))  # type: ignore[arg-type]
    return change(row) if isinstance(row, Single) else row


def with_system(row: Single, system: str) -> Conversation:
    """Return the row with this system prompt, unless it has its own."""
    if isinstance(row, Text | TokenRow):
        raise InputError("a system prompt cannot be added to text or input_ids")
    chat = row.as_conversation() if isinstance(row, Completion) else row
    if chat.messages[0]["role"] == "system":
        return chat
    messages = [{"role": "system", "content": system}, *chat.messages]
    return replace(chat, messages=messages, first_trained=chat.first_trained + 1)


def with_tools(row: Row, tools: list[Any]) -> Conversation:
    """Return the row with these tools, unless it has its own."""
    if not isinstance(row, Dialogue):
        raise InputError("tools cannot be added to text or input_ids")
    chat = row.as_conversation() if isinstance(row, Completion) else row
    return replace(chat, tools=chat.tools or tools)


def with_answer(row: Dialogue, answer: str) -> Dialogue:
    """Return the row with this answer, unless it has its own that is not masked."""
    if isinstance(row, Completion):
        return row if row.completion is not None else replace(row, completion=answer)
    if row.is_answered and row.messages[-1].get(TRAIN, True):
        return row
    before = row.messages[: -1 if row.is_answered else None]
    return replace(row, messages=[*before, {"role": "assistant", "content": answer}])
