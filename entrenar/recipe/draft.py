"""A recipe that `entrenar init` is writing, with a comment beside each key."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine.formats.files import StagedOutputs
from entrenar.outputs import check_file
from entrenar.recipe import yaml_text
from entrenar.recipe.schema import known_keys
from entrenar.results import Result
from entrenar.text import counted, one_line, plain, table

LONGEST_LIST = 80  # characters; a longer one has a line for each item
HEADER = "# Check it with `entrenar validate` and `entrenar plan`, and then `entrenar train` it.\n"


class Key(NamedTuple):
    """A key's value in the recipe, and the comment beside it."""

    value: Any
    comment: str
    is_proposal: bool = False  # the comment says why the data calls for this value


class Draft(NamedTuple):
    """A recipe that is being written: its dotted keys, and the files that go beside it."""

    output: Path
    keys: dict[str, Key]
    files: dict[Path, str]
    notes: Sequence[str] = ()  # comments above the keys

    def propose(self, key: str, value: Any, reason: str) -> None:
        self.keys[key] = Key(value, reason, is_proposal=True)

    def relative(self, path: Path) -> str:
        return os.path.relpath(path.parent.resolve() / path.name, self.output.resolve().parent)

    def text(self) -> str:
        lines, section = [_comment(note) for note in self.notes], ""
        for name in sorted(self.keys, key=known_keys().index):
            (parent, _, key), (value, comment, _) = name.partition("."), self.keys[name]
            lines += [f"{parent}:"] if key and parent != section else []
            place, section = f"  {key}" if key else parent, parent
            if isinstance(value, list) and value[1:] and len(_yaml(value)) > LONGEST_LIST:
                lines += [f"{place}:  {_comment(comment)}", *(f"    - {_yaml(x)}" for x in value)]
            else:
                lines.append(f"{place}: {_yaml(value)}  {_comment(comment)}")
        return HEADER + "\n".join(lines) + "\n"

    def write(self, inputs: Sequence[Path], overwrite: bool) -> None:
        for file in self.files:
            check_file(file, [self.output, *inputs], overwrite)
        with StagedOutputs() as staging:
            for file, text in {self.output: self.text(), **self.files}.items():
                staging.stage(file).write_text(text, encoding="utf-8")

    def result(self, rows: int) -> Result:
        """Return the JSON fields, and the proposals with their reasons."""
        proposals = {key: x for key, x in self.keys.items() if x.is_proposal}
        fields = {
            "output": str(self.output),
            "rows": rows,
            "task": self.keys["task.name"].value,
            "columns": self.keys.get("data.columns", Key({}, "")).value,
            "reasons": {key: x.comment for key, x in proposals.items()},
        }
        lines = table([[f"  {key}: {_yaml(x.value)}", x.comment] for key, x in proposals.items()])
        heading = f"Wrote {self.output}, for {counted(rows, 'row')}:"
        return Result(fields, "\n".join([heading, *lines]))


def _comment(text: str) -> str:
    return f"# {plain(one_line(text))}"


def _yaml(value: Any) -> str:
    """Return a value as YAML on one line."""
    return yaml_text.dump([value], in_one_line=True).strip()[1:-1]
