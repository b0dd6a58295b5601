"""Parsing of tool definitions and tool calls into the form that chat templates expect."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from engine.data.formats.dialects import TOOL_KEYS, WRAPPERS
from engine.data.formats.masks import pop_flag
from engine.data.values import Fields, is_empty, unpack_json
from engine.errors import InputError

CALL_KEYS = ("name", "id", "type")
# Templates write line breaks in strings as they are, and names that Python would not take.
STRING_OR_NAME = re.compile(
    r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<![\w.-])[\w.-]+(?=\s*[(=])""", re.S
)


def read_tools(value: Any) -> list[Fields] | None:
    """Return tool definitions as clients send them: {"type": "function", "function": {...}}."""
    if is_empty(value):
        return None
    tools = []
    for outer, function in _functions(value, "tools", {}):
        if outer.get("function") is function:  # as it is written, since templates print it whole
            tools.append(outer)
            continue
        function = {key: x for key, x in renamed(function).items() if key != "type"}
        if isinstance(schema := function.get("parameters"), dict) and "json" in schema:
            function["parameters"] = unpack_json(schema["json"], "tools")
        tools.append({"type": "function", "function": function})
    return tools or None


def read_calls(value: Any, place: str) -> list[Fields]:
    """Return tool calls with their arguments as an object, even if they were JSON text."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{", '"')):
        value = list(python_calls(value, place))
    calls = []
    for outer, written in _functions(value, place, {}):
        function = {key: x for key, x in renamed(written).items() if x is not None}
        if False in (pop_flag(function, place), pop_flag(outer := dict(outer), place)):
            raise InputError(f"a call in {place} is masked; only a whole turn can be masked")
        arguments = function.pop("arguments" if "arguments" in function else "parameters", None)
        others = [k for k, x in function.items() if k not in CALL_KEYS and not is_empty(x)]
        if arguments is None and others:
            raise InputError(f"a call in {place} has no arguments; found {', '.join(others)}")
        arguments = unpack_json(arguments or {}, f"{place}.arguments")
        if not isinstance(arguments, dict):
            raise InputError(f"the arguments in {place} must be an object")
        if outer.get("function") is not written:
            outer = ({"id": function["id"]} if "id" in function else {}) | {"type": "function"}
        calls.append(outer | {"function": {"name": function["name"], "arguments": arguments}})
    return calls


def function_names(items: Any) -> list[str]:
    """Return the function names of parsed tool calls or definitions."""
    return [item["function"]["name"] for item in items or ()]


def renamed(item: Fields) -> Fields:
    """Return a call, a result or a definition with its keys under their standard names."""
    return {TOOL_KEYS.get(key.lower(), key): value for key, value in item.items()}


def _functions(value: Any, place: str, outer: Fields) -> Iterator[tuple[Fields, Fields]]:
    """Yield each object that has a name, with the object that encloses it."""
    value = unpack_json(value, place)
    fields = value if isinstance(value, dict) else {}
    wrappers = [key for key in fields if key.lower() in WRAPPERS]
    if isinstance(value, list):
        for item in value:
            yield from _functions(item, place, {})
    elif wrappers and ("name" not in fields or isinstance(fields.get("function"), dict)):
        yield from _functions(fields[wrappers[0]], place, fields)
    elif isinstance(fields.get("name"), str):
        yield outer, fields
    else:
        raise InputError(f"{place} must be a list of functions, each with a name")


def python_calls(text: str, place: str) -> Iterator[Fields]:
    """Yield the calls that are written as Python's, a line each or in a list: tide(port="Vigo")."""
    names: dict[str | None, str] = {}  # by the identifiers that stand for them

    def as_python(found: re.Match[str]) -> str:
        if string := found[1]:
            return string.replace("\n", r"\n").replace("\r", r"\r")
        names[identifier := f"_{len(names)}"] = found[0]
        return identifier

    try:
        match statements := ast.parse(STRING_OR_NAME.sub(as_python, text.strip())).body:
            case [ast.Expr(ast.List(items))]:
                statements = [ast.Expr(item) for item in items]
        for statement in statements:
            match statement:
                case ast.Expr(ast.Call(ast.Name(function), [], keywords)):
                    rewrite = _JsonConstants().visit
                    arguments = {names[x.arg]: ast.literal_eval(rewrite(x.value)) for x in keywords}
                    yield {"name": names[function], "arguments": arguments}
                case _:
                    raise ValueError
    except (SyntaxError, KeyError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(f"{place} must be JSON, or calls such as name(key=value)") from None


class _JsonConstants(ast.NodeTransformer):
    """A rewriter of the names true, false and null to constants, as in JSON arguments."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        constants = {"true": True, "false": False, "null": None}
        return ast.Constant(constants[node.id]) if node.id in constants else node
