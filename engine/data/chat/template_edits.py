"""Edits to a chat template's source, so that any renderer prompts the model as training did.

What is added keeps to the Jinja that llama.cpp's engine also runs.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from engine.data.chat.template import ChatTemplate
from engine.errors import InputError
from engine.formats.tokenizer import SavedTemplate, as_block

ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})

SYSTEM = """\
{%- if messages[0].role not in ["system", "developer"] %}
    {%- set messages = [{"role": "system", "content": VALUE}] + messages %}
{%- endif %}
"""
SYSTEM_PATTERN = re.compile(re.escape(SYSTEM).replace("VALUE", '(".*")'))
EOS_AFTER_ANSWERS = """\
{%- set with_eos = namespace(messages=[]) %}
{%- for turn in messages %}
    {%- set ends = turn.role == "assistant" and turn.content is string and not turn.tool_calls %}
    {%- if ends and CONDITION and not turn.content.endswith(VALUE) %}
        {%- set turn = COPY %}
    {%- endif %}
    {%- set with_eos.messages = with_eos.messages + [turn] %}
{%- endfor %}
{%- set messages = with_eos.messages %}
"""
WITHOUT_SUFFIX = """\
{% endset %}
{%- if add_generation_prompt and rendered.endswith(VALUE) %}
    {{- rendered.rsplit(VALUE, 1)[0] }}
{%- else %}
    {{- rendered }}
{%- endif %}
"""


def literal(value: Any) -> str:
    """Return a JSON value as a Jinja literal, with strings escaped so that they are never run."""
    if isinstance(value, str):
        return f'"{value.translate(ESCAPES)}"'
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(x)}" for k, x in value.items()) + " }"
    return "none" if value is None else json.dumps(value)


def prefixed(template: SavedTemplate, statements: str) -> SavedTemplate:
    return template.edited(lambda source: statements + source)


def with_values(template: SavedTemplate, variables: Mapping[str, Any]) -> SavedTemplate:
    """Return the template with these variables fixed, whatever its caller passes."""
    lines = (f"{{%- set {name} = {literal(x)} %}}\n" for name, x in variables.items())
    return prefixed(template, "".join(lines))


def with_defaults(template: SavedTemplate, variables: Mapping[str, Any]) -> SavedTemplate:
    """Return the template with defaults for these variables, which its caller can override."""
    known = ChatTemplate(template.source, {}, template.file).variables
    for name in variables:
        if name not in known:
            raise InputError(f"the chat template has no variable '{name}' to set")
    lines = (
        f"{{%- set {name} = {name} if {name} is defined else {literal(x)} %}}\n"
        for name, x in variables.items()
    )
    return prefixed(template, "".join(lines))


def with_system(template: SavedTemplate, prompt: str | None) -> SavedTemplate:
    """Return the template with this default system prompt, or none, replacing one added before."""
    statements = SYSTEM.replace("VALUE", literal(prompt)) if prompt else ""
    return template.edited(lambda source: statements + SYSTEM_PATTERN.sub("", source))


def default_system(template: SavedTemplate | None) -> str | None:
    """Return the system prompt that `with_system` added to the template, if any."""
    found = SYSTEM_PATTERN.search(template.source) if template else None
    return json.loads(found[1], strict=False) if found else None


def with_eos(template: SavedTemplate, eos: str, *, earlier: bool, last: bool) -> SavedTemplate:
    """Return the template with `eos` after the last answer's text, the earlier ones', or both."""
    condition = "true" if earlier and last else "loop.last" if last else "not loop.last"
    copy = '{"role": turn.role, "content": turn.content + VALUE'
    keys = [x for x in ("name", "reasoning_content") if x in template.source]
    copy += "".join(f', "{key}": turn.{key}' for key in keys) + "}"
    statements = EOS_AFTER_ANSWERS.replace("CONDITION", condition).replace("COPY", copy)
    return prefixed(template, statements.replace("VALUE", literal(eos)))


def without_prompt_suffix(template: SavedTemplate, suffix: str) -> SavedTemplate:
    """Return the template with `suffix` taken off the end of its generation prompt."""
    ending = WITHOUT_SUFFIX.replace("VALUE", literal(suffix))
    return template.edited(lambda source: "{%- set rendered %}" + as_block(source) + ending)
