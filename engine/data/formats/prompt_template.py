"""A prompt that is made of a row's fields, by a template such as "Summarise:\\n{dialogue}"."""

from collections.abc import Sequence
from functools import lru_cache
from string import Formatter

from engine.data.values import Fields, checked_text, field_name, is_absent
from engine.errors import InputError


@lru_cache(maxsize=64)
def parse_template(template: str) -> tuple[tuple[str, str | None], ...]:
    """Return a template's texts, each with the field after it, or raise ValueError."""
    problem = "should be text with fields in braces, such as {question}; write a brace as {{ or }}"
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        raise ValueError(problem) from None
    names = [name for _, name, _, _ in parts if name is not None]
    if not names or not all(names) or any(spec or kind for _, _, spec, kind in parts):
        raise ValueError(problem)
    return tuple((text, name and field_name(name)) for text, name, _, _ in parts)


def template_fields(*templates: str) -> list[str]:
    return list(dict.fromkeys(x for each in templates for _, x in parse_template(each) if x))


def take_prompt(templates: Sequence[str], fields: Fields) -> str | None:
    """Fill the first template whose fields all have text, and remove those from `fields`.

    It returns None for a row that has none of the templates' fields.
    """
    named = [x for x in template_fields(*templates) if x in fields]
    texts = {x: checked_text(fields[x], x) for x in named if not is_absent(fields[x])}
    texts = {name: text for name, text in texts.items() if text.strip()}
    for template in templates if named else ():
        if not (missing := [x for x in template_fields(template) if x not in texts]):
            for name in named:
                if name not in texts or name in template_fields(template):
                    del fields[name]
            return "".join(text + (texts[x] if x else "") for text, x in parse_template(template))
    if named:
        advice = "list a second template after it, for such rows"
        raise InputError(f"the row has no {missing[0]} for its prompt_template; {advice}")
    return None
