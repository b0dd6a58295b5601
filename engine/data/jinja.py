"""The sandboxed Jinja environment that chat templates run in, with limits on time and memory."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.errors import InputError

# For one rendering. A conversation of 1,000 messages takes a few milliseconds.
MAX_SECONDS, MAX_BYTES, MAX_CHARACTERS = 3, 256 << 20, 32 << 20
LOOK_SECONDS = 0.01  # between two looks at the processor's time and the memory that are in use


class LimitError(Exception):
    """A template that passed a limit. Jinja does not catch it."""


class _GenerationTag(Extension):
    """Some templates mark answers with {% generation %}. It prints its body unchanged."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _require_size(characters: float) -> None:
    if characters > MAX_CHARACTERS:
        raise LimitError(f"makes more than {MAX_CHARACTERS:,} characters")


def _require_small_result(name: str, values: Iterable[Any]) -> None:
    """Refuse a call that could fill the memory at once: padding to a width, or a large product."""
    values = list(values)
    _require_size(max((x for x in values if type(x) is int), default=0))
    match name, [x for x in values if isinstance(x, str | list)]:
        case "replace", [str(text), str(old), str(new)] if len(new) > len(old):
            _require_size(text.count(old) * len(new))
        case "join", [first, second]:
            _require_size(len(first) * len(second))


def _checking(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*values: Any, **options: Any) -> Any:
        _require_small_result(name, (*values, *options.values()))
        return function(*values, **options)

    return checked


class Environment(ImmutableSandboxedEnvironment):
    """Jinja as transformers sets it up. It needs no signal or thread to stop a template."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.globals["raise_exception"], self.filters["tojson"] = _refuse, _to_json
        for name in ("batch", "center", "indent", "join", "replace", "slice"):
            self.filters[name] = _checking(name, self.filters[name])
        self.filters["_look"] = pass_context(lambda context, value: self._look())
        self._is_safe: dict[tuple[type, str], bool] = {}
        self._next_look = 0.0
        self._first_look: tuple[float, int] | None = None

    def limited(self, tree: nodes.Template) -> Template:
        """Compile a parsed template to look at its limits in each loop, macro and assignment."""
        for node in [tree, *tree.find_all(nodes.Stmt)]:
            for name, block in list(node.iter_fields(only=("body", "else_"))):
                looked = [_look()] * isinstance(node, nodes.For | nodes.Macro)
                for statement in block:
                    looked += [statement, _look()] if _may_grow(statement) else [statement]
                setattr(node, name, looked if block else [])
        tree.set_environment(self)
        return self.from_string(tree)

    def render(self, template: Template, variables: dict[str, Any]) -> str:
        self._next_look, self._first_look = time.monotonic() + LOOK_SECONDS, None
        return template.render(variables)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        _require_size(sum(map(len, pieces := list(pieces))))
        return "".join(pieces)

    def is_safe_attribute(self, owner: Any, name: str, value: Any) -> bool:
        """Jinja's answer depends only on the type and the name, and takes half of a rendering."""
        if (key := (type(owner), name)) not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(owner, name, value)
        return self._is_safe[key]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = (
            x if isinstance(x, int) else len(x) if hasattr(x, "__len__") else 0
            for x in (left, right)
        )
        if operator == "**":
            _require_size(a.bit_length() * b * 100)
        elif not (isinstance(left, int) and isinstance(right, int)):
            _require_size(a * b)
        else:
            _require_size((a.bit_length() + b.bit_length()) * 100)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *values: Any, **options: Any) -> Any:
        if isinstance(owner := getattr(function, "__self__", None), str):
            _require_small_result(function.__name__, (owner, *values))
        return super().call(context, function, *values, **options)

    def _look(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        import psutil

        seconds, used = time.thread_time(), psutil.Process().memory_info().rss
        self._next_look, self._first_look = now + LOOK_SECONDS, self._first_look or (seconds, used)
        if seconds - self._first_look[0] > MAX_SECONDS:
            raise LimitError(f"takes more than {MAX_SECONDS} seconds")
        if used - self._first_look[1] > MAX_BYTES:
            raise LimitError(f"takes more than {MAX_BYTES >> 20} MiB")


def _look() -> nodes.Stmt:
    return nodes.ExprStmt(nodes.Filter(nodes.Const(None), "_look", [], [], None, None), lineno=1)


def _may_grow(statement: nodes.Node) -> bool:
    return isinstance(statement, nodes.Assign) and any(
        statement.find_all((nodes.Add, nodes.Concat))
    )


@contextmanager
def compiling(path: Path | None) -> Iterator[None]:
    """Report a template that Jinja cannot compile, with its line if `path` holds only it."""
    try:
        yield
    except TemplateSyntaxError as error:
        line = error.lineno if path and path.suffix != ".json" else None
        message = f"the chat template is not valid Jinja: {error.message}"
        raise InputError(message, path, line) from None
    except SyntaxError as error:  # in the Python that Jinja made of it
        raise InputError(f"the chat template is not valid Jinja: {error.msg}", path) from None
    except (RecursionError, MemoryError):
        raise InputError("the chat template is nested too deeply", path) from None
