"""Changes to a chat template's source, which are saved with the model."""

from collections.abc import Mapping
from typing import Any

from jinja2 import meta

from engine.data.jinja import compiling, new_environment
from engine.data.template import GIVEN
from engine.errors import InputError
from engine.formats.tokenizer import SavedTemplate


def with_defaults(template: SavedTemplate, variables: Mapping[str, Any]) -> SavedTemplate:
    """The same template, which assumes these values wherever it is taken."""
    with compiling(template.file):
        known = meta.find_undeclared_variables(new_environment().parse(template.source))
    for name in variables:
        if name not in known or name in GIVEN:
            raise InputError(f"the chat template has no variable '{name}' to set")
    # To Jinja, these are literals: a string in them is never run.
    lines = [f"{{%- set {x} = {x} if {x} is defined else {y!r} %}}\n" for x, y in variables.items()]
    return template._replace(source="".join(lines) + template.source)
