"""Parsing of the tool calls in a model's answer."""

import re
from contextlib import suppress
from typing import Any

from engine.data.formats.messages import Message
from engine.data.formats.tools import read_calls
from engine.data.values import Fields, parse_json
from engine.errors import InputError

TAGGED = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S)
REASONING = re.compile(r"\s*<think>.*?</think>", re.S)


def as_message(answer: str) -> Message:
    """Return an answer as the assistant's message, with its tool calls taken out of its text.

    Calls are JSON between <tool_call> tags, as in the Hermes format, or else the whole answer, as
    Llama and Mistral write them. One that is not well formed stays text.
    """
    calls: list[Fields] = []

    def take(tagged: re.Match[str]) -> str:
        calls.extend(found := _calls(tagged[1]))
        return "" if found else tagged[0]

    reasoning, text = split_reasoning(answer)
    text = "" if (calls := _calls(text)) else TAGGED.sub(take, text)
    if not calls:
        return {"role": "assistant", "content": answer}
    return {"role": "assistant", "content": (reasoning + text).strip(), "tool_calls": calls}


def calls_in(answer: str) -> list[Fields]:
    """Return an answer's tool calls, in the form that a message has them in."""
    return list(as_message(answer).get("tool_calls", ()))


def split_reasoning(answer: str) -> tuple[str, str]:
    """Return the <think> block that an answer opens with, if any, and the rest."""
    end = found.end() if (found := REASONING.match(answer)) else 0
    return answer[:end], answer[end:]


def _calls(text: str) -> list[Fields]:
    with suppress(InputError):
        value = parse_json(text.strip())
        if all(map(_is_call, items := value if isinstance(value, list) else [value])):
            return read_calls(items, "the answer")
    return []


def _is_call(item: Any) -> bool:
    return isinstance(item, dict) and "name" in item and bool({"arguments", "parameters"} & {*item})
