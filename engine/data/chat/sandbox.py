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
CHECK_SECONDS = 0.01  # between two checks of the CPU time and the memory in use


class LimitError(Exception):
    """An error for a template that exceeds a limit, of a type that Jinja does not catch."""


class _GenerationTag(Extension):
    """Support for the {% generation %} tag around answers. Its body is printed unchanged."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _require_size(characters: float) -> None:
    if characters > MAX_CHARACTERS:
        raise LimitError(f"makes more than {MAX_CHARACTERS:,} characters")


def _require_small_result(name: str, values: Iterable[Any]) -> None:
    """Reject a call that could fill memory at once, such as padding to a huge width."""
    values = list(values)
    _require_size(max((x for x in values if type(x) is int), default=0))
    match name, [x for x in values if isinstance(x, str | list)]:
        case "replace", [str(text), str(old), str(new)] if len(new) > len(old):
            _require_size(text.count(old) * len(new))
        case "join", [first, second]:
            _require_size(len(first) * len(second))


def _magnitude(value: Any) -> int:
    return value if isinstance(value, int) else len(value) if hasattr(value, "__len__") else 0


def _size_checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*values: Any, **options: Any) -> Any:
        _require_small_result(name, (*values, *options.values()))
        return function(*values, **options)

    return checked


class Environment(ImmutableSandboxedEnvironment):
    """A Jinja sandbox set up as in transformers. It enforces limits without signals or threads."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals["raise_exception"], self.filters["tojson"] = _raise_exception, _to_json
        for name in ("batch", "center", "indent", "join", "replace", "slice"):
            self.filters[name] = _size_checked(name, self.filters[name])
        self.filters["_check"] = pass_context(lambda context, value: self._check())
        self._is_safe: dict[tuple[type, str], bool] = {}
        self._next_check = 0.0
        self._baseline: tuple[float, int] | None = None

    def compile_limited(self, tree: nodes.Template) -> Template:
        """Compile a parsed template with a limit check in each loop, macro and assignment."""
        for node in [tree, *tree.find_all(nodes.Stmt)]:
            for name, block in list(node.iter_fields(only=("body", "else_"))):
                checked = [_check()] * isinstance(node, nodes.For | nodes.Macro)
                for statement in block:
                    checked += [statement, _check()] if _may_grow(statement) else [statement]
                setattr(node, name, checked if block else [])
        tree.set_environment(self)
        return self.from_string(tree)

    def render(self, template: Template, variables: dict[str, Any]) -> str:
        self._next_check, self._baseline = time.monotonic() + CHECK_SECONDS, None
        return template.render(variables)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        _require_size(sum(map(len, pieces := list(pieces))))
        return "".join(pieces)

    def is_safe_attribute(self, owner: Any, name: str, value: Any) -> bool:
        """Memoize Jinja's check, which needs only the type and name, and takes half the time."""
        if (key := (type(owner), name)) not in self._is_safe:
            self._is_safe[key] = super().is_safe_attribute(owner, name, value)
        return self._is_safe[key]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        a, b = _magnitude(left), _magnitude(right)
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

    def _check(self) -> None:
        if (now := time.monotonic()) < self._next_check:
            return
        import psutil

        seconds, used = time.thread_time(), psutil.Process().memory_info().rss
        self._next_check, self._baseline = now + CHECK_SECONDS, self._baseline or (seconds, used)
        if seconds - self._baseline[0] > MAX_SECONDS:
            raise LimitError(f"takes more than {MAX_SECONDS} seconds")
        if used - self._baseline[1] > MAX_BYTES:
            raise LimitError(f"takes more than {MAX_BYTES >> 20} MiB")


def _check() -> nodes.Stmt:
    return nodes.ExprStmt(nodes.Filter(nodes.Const(None), "_check", [], [], None, None), lineno=1)


def _may_grow(statement: nodes.Node) -> bool:
    additions = statement.find_all((nodes.Add, nodes.Concat))
    return isinstance(statement, nodes.Assign) and any(additions)


@contextmanager
def compiling(path: Path | None) -> Iterator[None]:
    """Turn Jinja's compile errors into InputError, with a line number if `path` is not JSON."""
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
