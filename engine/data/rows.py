"""What a row of data can be, once it is recognised."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from engine.data.masks import TRAIN
from engine.data.messages import Message
from engine.errors import InputError

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    first_trained: int = 0  # assistant turns before this message belong to the prompt
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template

    @property
    def is_answered(self) -> bool:
        """Whether it ends in an answer. An assistant turn that ends the prompt is a prefill."""
        return self.messages[-1]["role"] == "assistant" and len(self.messages) > self.first_trained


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
    prompt_length: int = 0  # in characters, which are not trained


Dialogue: TypeAlias = Conversation | Completion
Single: TypeAlias = Dialogue | Text | TokenRow


@dataclass(frozen=True)
class Pair:
    chosen: Single
    rejected: Single


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str | list[str] | float | None  # None: it is to be predicted


@dataclass(frozen=True)
class Prompt:
    """For the model to answer, and a reward function to judge."""

    row: Dialogue
    columns: Mapping[str, Any]


Row: TypeAlias = Single | Pair | Labelled | Prompt


def contents_of(row: Row) -> list[Any]:
    """Return the texts and messages that a row is made of."""
    match row:
        case Conversation(messages, _, tools):
            return [*messages, tools]
        case Completion(prompt, completion):
            return [prompt, completion]
        case Text(text) | Labelled(text):
            return [text]
        case Pair(chosen, rejected):
            return contents_of(chosen) + contents_of(rejected)
    return []


def with_system(row: Single, system: str) -> Conversation:
    """The row with this system prompt, unless it has its own."""
    if isinstance(row, Text | TokenRow):
        raise InputError("a system prompt cannot be added to text or input_ids")
    chat = row.as_conversation() if isinstance(row, Completion) else row
    if chat.messages[0]["role"] == "system":
        return chat
    messages = [{"role": "system", "content": system}, *chat.messages]
    return replace(chat, messages=messages, first_trained=chat.first_trained + 1)


def answered(row: Dialogue, answer: str) -> Dialogue:
    """The row with this answer, unless it has its own that is not masked."""
    if isinstance(row, Completion):
        return row if row.completion is not None else replace(row, completion=answer)
    if row.is_answered and row.messages[-1].get(TRAIN, True):
        return row
    before = row.messages[: -1 if row.is_answered else None]
    return replace(row, messages=[*before, {"role": "assistant", "content": answer}])
