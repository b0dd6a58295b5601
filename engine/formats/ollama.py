"""Ollama's Modelfile. Ollama does not run Jinja, so the chat template is restated as a Go one."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from engine.errors import InputError

Render = Callable[[Sequence[dict[str, str]]], str]  # adds the generation prompt
Separators = dict[tuple[str, str], str]  # the text between two roles; "" is the start or end

SAMPLES = (("user",), ("user", "assistant", "user", "assistant", "user"))
PLACEHOLDER = '\ue000aA "<&>\n\ue000'  # mangled by any template that edits messages


def go_template(render: Render) -> str | None:
    """Derive a Go template from sample renderings. Return None unless roles alone decide it."""
    separators: Separators = {}
    for roles in (*SAMPLES, *(("system", *sample) for sample in SAMPLES)):
        try:
            text = render([{"role": role, "content": PLACEHOLDER} for role in roles])
        except InputError:
            if roles[0] == "system":  # some templates reject a system message
                break
            return None
        parts = text.split(PLACEHOLDER)
        if len(parts) != len(roles) + 1:
            return None
        for pair, part in zip(pairwise(("", *roles, "")), parts, strict=True):
            if separators.setdefault(pair, part) != part:
                return None
    ending = separators.pop(("user", ""))
    # Any other message gets the separator that precedes a user or assistant turn in the samples.
    pairs = separators.items()
    cases = [f'and (eq $last "{a}") (eq .Role "{b}") }}}}{_literal(x)}' for (a, b), x in pairs]
    cases.append(f'eq .Role "assistant" }}}}{_literal(separators["user", "assistant"])}')
    return (
        '{{- $last := "" }}{{ range .Messages }}\n{{- if '
        + "\n{{- else if ".join(cases)
        + f"\n{{{{- else }}}}{_literal(separators['assistant', 'user'])}"
        + "\n{{- end }}{{ .Content }}{{ $last = .Role }}{{ end }}\n"
        + f'{{{{- if ne $last "assistant" }}}}{_literal(ending)}{{{{ end }}}}'
    )


def path_beside(gguf_file: Path) -> Path:
    return gguf_file.with_name(gguf_file.name.removesuffix(".gguf") + ".Modelfile")


def modelfile(
    gguf_name: str, template: str | None, system: str | None, stops: Iterable[str]
) -> str:
    lines = [f'FROM "./{gguf_name}"', *([f'TEMPLATE """{template}"""'] if template else [])]
    # The template has the same default, for a prompt that a Modelfile cannot quote.
    if system and _can_triple_quote(system):
        lines.append(f'SYSTEM """{system}"""')
    # A value has no escapes. The GGUF file names the same tokens, so one can be left out.
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if can_quote(stop)]
    return "".join(f"{line}\n" for line in lines)


def can_quote(text: str) -> bool:
    return text.isprintable() and '"' not in text


def _can_triple_quote(text: str) -> bool:
    lines = text.replace("\t", " ").split("\n")
    return '"""' not in text and '"' not in text[0] + text[-1] and all(map(str.isprintable, lines))


def _literal(text: str) -> str:
    """Return a Go template action that prints `text`, whatever braces and quotes it has."""
    escaped = "".join(x if can_quote(x) and x != "\\" else _escape(x) for x in text)
    return f'{{{{ "{escaped}" }}}}'


def _escape(character: str) -> str:
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"
