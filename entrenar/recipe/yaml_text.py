"""YAML as recipes use it: `1e-4` is a number, a key appears once, and every key knows its line."""

import re
import unicodedata
from copy import copy
from pathlib import Path
from typing import Any

import yaml

from engine.errors import InputError
from engine.formats.text import open_text

# Far above real use. Values are counted too, as aliases can multiply a small file.
LONGEST, MOST_VALUES, DEEPEST = 1 << 20, 100_000, 32

# Pasting from a web page brings characters that look like a space, or like nothing.
_ODD = "[\xa0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]"
# One where a space would be syntax: before a line's text, after a lone word, or beside a key.
_MISPLACED = re.compile(rf"^ *(-|[\w.-]+:)?{_ODD}|\A[\w./~-]+{_ODD}+\Z", re.MULTILINE)
# YAML 1.1 folds U+0085 into a space, so a noncharacter stands for it while the text is parsed.
_NEXT_LINE, _STAND_IN = "\x85", "\ufdd0"
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level > DEEPEST:  # the scanner's time grows with its square
            problem = f"more than {DEEPEST} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        super().fetch_flow_collection_start(token)

    def scan_plain(self) -> Any:
        token: Any = super().scan_plain()
        written = self.buffer[token.start_mark.pointer : token.end_mark.pointer]
        if found := _MISPLACED.search(written):
            mark, odd = copy(token.start_mark), found[0][-1]
            mark.line += written.count("\n", 0, found.end())
            advice = "use an ordinary space, or put the text in quotes"
            problem = f"it has {_named(odd)} where a space would go; {advice}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return token

    def compose_scalar_node(self, anchor: Any) -> Any:
        node = super().compose_scalar_node(anchor)
        node.value = node.value.replace(_STAND_IN, _NEXT_LINE)
        return node


class _Dumper(yaml.SafeDumper):
    event: Any

    def choose_scalar_style(self) -> Any:
        """Choose double quotes for text with unprintable characters, which only they preserve."""
        text = self.event.value if self.flow_level else self.event.value.replace("\n", "")
        return super().choose_scalar_style() if text.isprintable() else '"'


def _named(character: str) -> str:
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'a control character').lower()})"


for _dialect in (_Loader, _Dumper):
    # YAML 1.1 wants both a dot and a sign in a number with an exponent.
    _dialect.add_implicit_resolver("tag:yaml.org,2002:float", _SCIENTIFIC, "+-.0123456789")


def _integer(loader: Any, node: Any) -> Any:
    return int(node.value) if node.value.isdecimal() else loader.construct_yaml_int(node)


# To YAML 1.1, 010 is eight and a date is no text.
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse(text: str, source: Path | str, may_repeat: bool = False) -> tuple[Any, dict[str, int]]:
    """Return the document, and the line of each dotted key. If keys `may_repeat`, the last wins."""
    lines: dict[str, int] = {}
    values = 0

    def build(node: yaml.Node, path: tuple[str, ...]) -> Any:
        nonlocal values
        values += 1
        if values > MOST_VALUES or len(path) > DEEPEST:
            problem = f"more than {MOST_VALUES:,} values or {DEEPEST} levels of them"
            raise InputError(problem, source)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            lines.update((".".join((*path, str(i))), x.start_mark.line + 1) for i, x in items)
            return [build(item, (*path, str(index))) for index, item in enumerate(node.value)]
        if not isinstance(node, yaml.MappingNode):
            try:
                return loader.construct_object(node)
            except (LookupError, ValueError):
                message = f"'{node.value}' is not a valid {node.tag.rpartition(':')[2]}"
                raise InputError(message, source, node.start_mark.line + 1) from None
        mapping = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError("a key must be a plain word", source, line)
            if key.value == "<<":
                problem = "YAML's merge key is not supported; write the keys out"
                raise InputError(problem, source, line)
            dotted = ".".join((*path, key.value))
            if key.value in mapping and not may_repeat:
                problem = f"the key '{dotted}' is already set on line {lines[dotted]}"
                raise InputError(problem, source, line)
            lines[dotted] = line
            mapping[key.value] = build(value, (*path, key.value))
        return mapping

    try:
        loader = _Loader(text.replace(_NEXT_LINE, _STAND_IN))
        root = loader.get_single_node()
        return (None if root is None else build(root, ())), lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark and error.problem_mark.line + 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"not valid YAML: {problem}", source, line or None) from None
    except yaml.reader.ReaderError as error:
        problem = f"not valid YAML: it has {_named(text[error.position])}"
        raise InputError(problem, source, text.count("\n", 0, error.position) + 1) from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}", source) from None


def read(file: Path, may_repeat: bool = False) -> tuple[Any, dict[str, int]]:
    with open_text(file) as stream:
        text = stream.read(LONGEST + 1)
    if len(text) > LONGEST:
        raise InputError(f"it has more than {LONGEST:,} characters, too many for a recipe", file)
    return parse(text, file, may_repeat)


def dump(document: Any, in_one_line: bool = False) -> str:
    style: dict[str, Any] = {"default_flow_style": True, "width": LONGEST} if in_one_line else {}
    return str(yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style))
