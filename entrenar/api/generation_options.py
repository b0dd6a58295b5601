"""The options with which a model generates, and their checks."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from engine.data.formats.tools import read_tools
from engine.data.tokenization.example_tokenizer import ExampleTokenizer
from engine.data.values import TOO_DEEP, Fields
from engine.errors import InputError, placed
from engine.formats.text import read_text
from engine.generation.sampling import SamplingParams
from entrenar.api.arguments import refuse_given, refuse_unknown, require_integers, require_number
from entrenar.api.call import StrPath
from entrenar.data.in_memory import as_json_line

DEFAULT_NEW_TOKENS, HIGHEST_TEMPERATURE, HIGHEST_PENALTY = 256, 100, 100


class GenerationOptions(TypedDict, total=False):
    """The options of `entrenar generate`. A classifier or a regressor takes none of them."""

    max_new_tokens: int | None
    temperature: float | None  # by default 0, which is greedy
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    seed: int | None
    system: str | None  # "" leaves out the system prompt that the model was trained with
    tools: StrPath | Sequence[Mapping[str, Any]] | None  # a JSON file, or the definitions
    raw: bool  # continue the prompt, without the chat template


def check_options(options: GenerationOptions) -> None:
    refuse_unknown(options, GenerationOptions.__annotations__)
    top_p, top_k = options.get("top_p"), options.get("top_k")
    penalty = options.get("repetition_penalty")
    require_integers(1, max_new_tokens=options.get("max_new_tokens"), top_k=top_k)
    require_integers(0, seed=options.get("seed"))
    require_number("temperature", options.get("temperature"), HIGHEST_TEMPERATURE)
    require_number("top_p", top_p, 1)
    require_number("repetition_penalty", penalty, HIGHEST_PENALTY, least=1 / HIGHEST_PENALTY)
    if options.get("raw"):
        refuse_given("with ‹raw›", system=options.get("system"), tools=options.get("tools"))
    if not options.get("temperature"):
        refuse_given("without ‹temperature›", seed=options.get("seed"), top_p=top_p, top_k=top_k)


def sampling_params(tokenizer: ExampleTokenizer, options: GenerationOptions) -> SamplingParams:
    seed, top_p = options.get("seed"), options.get("top_p")
    return SamplingParams(
        options.get("max_new_tokens") or DEFAULT_NEW_TOKENS,
        tokenizer.stop_ids(),
        options.get("temperature") or 0.0,
        secrets.randbits(64) if seed is None else seed,
        top_k=options.get("top_k"),
        top_p=1.0 if top_p is None else top_p,
        repetition_penalty=options.get("repetition_penalty") or 1.0,
    )


def tools_file(options: GenerationOptions) -> Path | None:
    given = options.get("tools")
    return Path(given).expanduser() if isinstance(given, str | os.PathLike) else None


def tools_of(options: GenerationOptions, tokenizer: ExampleTokenizer) -> list[Fields] | None:
    """Return the definitions of the option `tools`, as a row's are once they are read."""
    if (given := options.get("tools")) is None:
        return None
    if not (template := tokenizer.saved.template) or "tools" not in template.source:
        advice = "train it with data.chat_template: chatml"
        raise InputError(f"‹tools› has no effect, as this model's template has no tools; {advice}")
    file = tools_file(options)
    with placed(file or "tools"):
        try:
            value = json.loads(read_text(file) if file else as_json_line(given, "tools"))
        except json.JSONDecodeError as error:
            raise InputError(f"not valid JSON: {error.msg}", file, error.lineno) from None
        except RecursionError:
            raise InputError(TOO_DEEP) from None
        listed = value.get("tools", value) if isinstance(value, dict) else value  # as in a request
        if not (tools := read_tools(listed)):
            raise InputError("‹tools› has no tool")
    return tools
