"""Chat templates, rendered as transformers renders them."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import meta, nodes

from engine.data.chat.sandbox import Environment, LimitError, compiling
from engine.data.formats.messages import Message
from engine.errors import InputError
from engine.formats.tokenizer import SavedTemplate

Tools: TypeAlias = Sequence[Any] | None

RESERVED = ("messages", "tools", "add_generation_prompt")  # variables that `render` always sets
PROBE = "QXJ7P"  # stands in for a text, and passes through any trimming or escaping unchanged


def prints_date(template: SavedTemplate | None) -> bool:
    return template is not None and "strftime_now" in template.source


class ChatTemplate:
    """A compiled chat template, with the keys and variables that its source refers to."""

    def __init__(
        self, source: str, special: Mapping[str, str], path: Path | None, day: date | None = None
    ):
        self._environment, self._source, self._path = Environment(), source, path
        self._exceeded: InputError | None = None
        # One date for all rows, so that two renderings of a row always agree.
        strftime = (day or date.today()).strftime
        self._environment.globals.update(special, strftime_now=strftime)
        with compiling(path):
            tree = self._environment.parse(source)
            self.keys = {x.attr for x in tree.find_all(nodes.Getattr)} | _strings([tree])
            self.separators = _separators(tree)  # that it splits a text at, or removes from it
            self._template = self._environment.compile_limited(tree)
        self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy

    @cached_property
    def variables(self) -> set[str]:
        """The names of the variables that a recipe or a row may set."""
        return meta.find_undeclared_variables(Environment().parse(self._source)) - {*RESERVED}

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        variables: Mapping[str, Any] | None = None,
        *,
        open_answer: bool = False,
    ) -> str:
        """Render a conversation as text, optionally followed by the generation prompt."""
        if self._exceeded:  # or each later attempt would take as long
            raise self._exceeded
        values = {"documents": None, **(variables or {}), "messages": messages, "tools": tools}
        values["add_generation_prompt"] = open_answer
        try:
            return self._environment.render(self._template, values)
        except LimitError as error:
            problem = f"the chat template {error} for one conversation, which is the limit"
            self._exceeded = InputError(problem, self._path)
            raise self._exceeded from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template rejects this conversation: {error}") from None


def _strings(trees: Sequence[nodes.Node]) -> set[str]:
    found = (x for tree in trees for x in (tree, *tree.find_all(nodes.Const)))
    return {x.value for x in found if isinstance(x, nodes.Const) and isinstance(x.value, str)}


def _separators(tree: nodes.Template) -> set[str]:
    calls = [(getattr(x.node, "attr", ""), x.args) for x in tree.find_all(nodes.Call)]
    calls += [(x.name, x.args) for x in tree.find_all(nodes.Filter)]
    cutting = ("split", "rsplit", "replace", "partition", "rpartition")
    return {x for name, given in calls if name in cutting for x in _strings(given[:1]) if x.strip()}
