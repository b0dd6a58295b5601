"""Parsing of the reasoning and the tool calls in a model's answer, in each family's notation."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from engine.data.formats import harmony
from engine.data.formats.literals import parse_literal
from engine.data.formats.messages import Message
from engine.data.formats.parts import REASONING
from engine.data.formats.tools import python_calls, read_calls
from engine.data.values import Fields, parse_json
from engine.errors import InputError

Tools: TypeAlias = Sequence[Fields] | None

GEMMA_QUOTE = '<|"|>'
MISTRAL_CALL, MISTRAL_ID, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))
XML_FUNCTION = re.compile(r"<function=([^>]+)>\s*(.*?)</function>", re.S)
XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>\s*", re.S)
GEMMA_CALL = re.compile(r"call:([^{]+)(\{.*)", re.S)
NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d\d?)?")  # as in JSON, and finite
BARE_KEY = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+):")


def _json_calls(text: str, tools: Tools) -> list[Fields]:
    items = value if isinstance(value := parse_json(text), list) else [value]
    keys = ({*item} if isinstance(item, dict) else set() for item in items)
    return items if all("name" in x and x & {"arguments", "parameters"} for x in keys) else []


def _json_or_xml_calls(text: str, tools: Tools) -> list[Fields]:
    """Parse Hermes' JSON, or Qwen3.5's tags, in which only a schema tells text from a number."""
    if not (call := XML_FUNCTION.fullmatch(text)):
        return _json_calls(text, tools)
    name, body = call.groups()
    arguments = {
        key: value if _takes_text(tools, name, key) else _value_of(value)
        for key, value in XML_PARAMETER.findall(body)
    }
    return [] if XML_PARAMETER.sub("", body) else [{"name": name, "arguments": arguments}]


def _takes_text(tools: Tools, name: str, key: str) -> bool:
    schema: Any = next((x["function"] for x in tools or () if x["function"]["name"] == name), None)
    for field in ("parameters", "properties", key, "type"):
        schema = schema.get(field) if isinstance(schema, dict) else None
    return schema == "string" or (isinstance(schema, list) and "string" in schema)


def _value_of(text: str) -> Any:
    value = parse_literal(text)
    is_number = isinstance(value, int | float) and NUMBER.fullmatch(text)
    is_json = isinstance(value, dict | list | bool) or text in ("null", "None")
    return value if is_number or is_json else text


def _gemma_calls(text: str, tools: Tools) -> list[Fields]:
    """Parse call:name{key:value}, which is JSON with bare keys and a token for a quote."""
    if not (call := GEMMA_CALL.fullmatch(text)):
        return []
    parts = call[2].split(GEMMA_QUOTE)
    parts[::2] = [BARE_KEY.sub(r'"\1":', re.sub(r"\bNone\b(?!:)", "null", x)) for x in parts[::2]]
    parts[1::2] = map(json.dumps, parts[1::2])
    return [{"name": call[1], "arguments": parse_json("".join(parts))}]


def _mistral_calls(text: str, tools: Tools) -> list[Fields]:
    name, separator, arguments = text.partition(MISTRAL_ARGUMENTS)
    if not separator:
        return _json_calls(text, tools)
    return [{"name": name.partition(MISTRAL_ID)[0], "arguments": parse_json(arguments)}]


def _python_calls(text: str, tools: Tools) -> list[Fields]:
    return list(python_calls(text, "the answer"))


Parser: TypeAlias = Callable[[str, Tools], list[Fields]]
# By the tags around the calls. Mistral's end where the next begins.
NOTATIONS: dict[tuple[str, str], Parser] = {
    ("<tool_call>", "</tool_call>"): _json_or_xml_calls,
    ("<|tool_call>", "<tool_call|>"): _gemma_calls,
    ("<|tool_call_start|>", "<|tool_call_end|>"): _python_calls,
    ("<function_calls>", "</function_calls>"): _python_calls,
    (MISTRAL_CALL, ""): _mistral_calls,
}
# What an answer cannot be read without, even where a tokenizer has it as a special token.
TAGS = set(sum((*REASONING_TAGS, *NOTATIONS), ())) - {""}
MARKUP = TAGS | {GEMMA_QUOTE, MISTRAL_ID, MISTRAL_ARGUMENTS}


def as_message(answer: str, tools: Tools = None) -> Message:
    """Return an answer as the assistant's message, with its tool calls taken out of its text.

    Calls are in Harmony or one of the `NOTATIONS`, or else are the whole answer in JSON, as Llama
    writes them. One that is not well formed stays text.
    """
    if parts := harmony.parse(answer):
        return _harmony_message(parts)
    reasoning, text = split_reasoning(answer)
    calls = _parsed(_json_calls, text, tools)

    def take(parse: Parser, tagged: re.Match[str]) -> str:
        calls.extend(found := _parsed(parse, tagged[1], tools))
        return "" if found else tagged[0]

    text = "" if calls else text
    for tags, parse in NOTATIONS.items():
        start, end = map(re.escape, tags)
        pattern = f"{start}((?:(?!{start}).)*{'?' * bool(end)}){end}"
        text = re.sub(pattern, partial(take, parse), text, flags=re.S)
    if not calls:
        return {"role": "assistant", "content": answer}
    return {"role": "assistant", "content": (reasoning + text).strip(), "tool_calls": calls}


def _harmony_message(answer: harmony.Answer) -> Message:
    """Return a message that gpt-oss's template takes, which has no text beside a call."""
    reasoning, content, calls = answer
    if calls:
        reasoning, content = "\n".join(filter(None, (reasoning, content))), ""
    fields = {REASONING: reasoning, "tool_calls": read_calls(calls, "the answer")}
    return {"role": "assistant", "content": content, **{k: x for k, x in fields.items() if x}}


def calls_in(answer: str, tools: Tools = None) -> list[Fields]:
    """Return an answer's tool calls, in the form that a message has them in."""
    return list(as_message(answer, tools).get("tool_calls", ()))


def split_reasoning(answer: str) -> tuple[str, str]:
    """Return the reasoning that an answer opens with, and the rest. A prompt may have begun it."""
    if (parts := harmony.parse(answer)) and parts.content and answer.endswith(parts.content):
        return answer.removesuffix(parts.content), parts.content
    for start, end in REASONING_TAGS:
        reasoning, found, rest = answer.partition(end)
        is_opening = start not in reasoning.lstrip().removeprefix(start)
        if found and is_opening and not _is_within_call(reasoning, rest):
            return reasoning + end, rest
    return "", answer


def _is_within_call(before: str, after: str) -> bool:
    return any(
        end and start in before.rpartition(end)[2] and end in after.partition(start)[0]
        for start, end in NOTATIONS
    )


def _parsed(parse: Parser, text: str, tools: Tools) -> list[Fields]:
    with suppress(InputError):
        return read_calls(parse(text.strip(), tools), "the answer")
    return []
