"""The chat formats that the tools know by name, as a recipe's chat template."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from entrenar.importers.conversion import Conversion

CONTENT, EOS = "{content}", "{eos}"


class ChatFormat(NamedTuple):
    """The text of each role's turn. The generation prompt is what precedes an answer's content."""

    system: str
    user: str
    assistant: str
    starts_with_bos: bool = False
    trims: bool = False  # the whitespace around a message

    def jinja(self) -> str:
        lines = ["{{- bos_token -}}"] * self.starts_with_bos + ["{%- for message in messages -%}"]
        content = "(message.content | trim)" if self.trims else "message.content"
        for role in ("system", "user", "assistant"):
            before, after = map(_expression, getattr(self, role).split(CONTENT))
            lines.append(f"  {{%- if message.role == '{role}' -%}}")
            lines += [f"    {{{{- {before} + {content} + {after} -}}}}", "  {%- endif -%}"]
        prompt = _expression(self.assistant.partition(CONTENT)[0])
        lines += ["{%- endfor -%}", f"{{{{- {prompt} if add_generation_prompt else '' -}}}}"]
        return "\n".join(lines) + "\n"


def _expression(text: str) -> str:
    return " + eos_token + ".join(map(json.dumps, text.split(EOS)))


_TURN = "<|start_header_id|>{}<|end_header_id|>\n\n{{content}}<|eot_id|>"
LLAMA_3 = ChatFormat(_TURN.format("system"), _TURN.format("user"), _TURN.format("assistant"), True)


def put_source(conversion: Conversion, source: str, key: str) -> None:
    """Write a Jinja template beside the recipe, and name it."""
    file = conversion.draft.output.with_suffix(".jinja")
    conversion.draft.files[file] = source
    conversion.put("data.chat_template", file.name, key)


def put_named(conversion: Conversion, name: str, key: str, own: Mapping[str, ChatFormat]) -> None:
    """Choose the template of a name: one of the tool's `own`, or else the model's."""
    advice = "set data.chat_template to a Jinja file or {from: MODEL}"
    if name == "chatml":
        conversion.put("data.chat_template", name, key)
    elif name in own:
        put_source(conversion, own[name].jinja(), key)
    elif conversion.tokenizer and not conversion.tokenizer.template:
        conversion.change(key, f"{name} is not built in, and the model has no template; {advice}")
    else:
        conversion.change(key, f"the model's own template is used; if {name} is another, {advice}")
