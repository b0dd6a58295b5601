"""Harmony, the notation in which gpt-oss answers: a run of messages, each on a channel.

Reasoning is on `analysis`, tool calls have a recipient, and the answer itself is on `final`.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from engine.data.values import Fields, parse_json
from engine.errors import InputError

CHANNEL, MESSAGE, END, CALL = "<|channel|>", "<|message|>", "<|end|>", "<|call|>"
MARKUP = {"<|start|>", "<|constrain|>", CHANNEL, MESSAGE, END}
FINAL = f"{CHANNEL}final{MESSAGE}"
BETWEEN = f"{END}<|start|>assistant"
RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Answer(NamedTuple):
    """An answer's texts by their purpose, and its calls."""

    reasoning: str
    content: str
    calls: list[Fields]


def without_final_header(text: str) -> str:
    """Return an answer as plain text if that is all it is, also while its header is incomplete."""
    return "" if text.startswith(CHANNEL) and FINAL.startswith(text) else text.removeprefix(FINAL)


def parse(text: str) -> Answer | None:
    """Take an answer apart, or return None if it is not in Harmony. A malformed call stays text."""
    header, found, _ = text.partition(MESSAGE)
    if not found or CHANNEL not in header:
        return None
    reasoning, content, calls = list[str](), list[str](), list[Fields]()
    for message in text.removesuffix(END).split(BETWEEN):
        header, _, body = message.partition(MESSAGE)
        if call := _call(header, body):
            calls.append(call)
        else:
            (reasoning if f"{CHANNEL}analysis" in header else content).append(body)
    return Answer("\n".join(reasoning), "\n".join(content), calls)


def _call(header: str, body: str) -> Fields | None:
    with suppress(InputError):
        if (recipient := RECIPIENT.search(header)) and isinstance(value := parse_json(body), dict):
            return {"name": recipient[1], "arguments": value}
    return None
