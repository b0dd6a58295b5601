"""`entrenar init --from`: a recipe with the meaning of another tool's configuration."""

from pathlib import Path

from engine.errors import InputError
from entrenar.importers import TOOLS
from entrenar.importers.config import ForeignConfig
from entrenar.importers.conversion import Conversion
from entrenar.importers.table import VERDICTS
from entrenar.outputs import check_file
from entrenar.recipe.draft import Draft
from entrenar.recipe.foreign import tool_of
from entrenar.results import Result
from entrenar.text import counted, one_line


def convert(
    file: Path, model: str | None, task: str | None, output: Path, overwrite: bool
) -> Result:
    """Write the recipe, unless a key is unsupported. `model` and `task` replace the file's own."""
    config = ForeignConfig(file)
    if not (name := tool_of(config.document)):
        raise InputError(f"this is no training configuration of {', '.join(TOOLS)}", file)
    check_file(output, [file], overwrite)
    conversion = Conversion(TOOLS[name], config, Draft(output, {}, {}), model, task)
    conversion.run()
    if task and task != conversion.task:
        raise InputError(f"‹template› has no effect, as this is of {conversion.task}", file)
    listed = {verdict: conversion.listed(verdict) for verdict in VERDICTS}
    fields = {
        x: [{"key": k, "reason": why} for k, why in keys.items()] for x, keys in listed.items()
    }
    lines = [line for verdict, keys in listed.items() for line in _section(verdict, keys)]
    if unsupported := listed["unsupported"]:
        keys = f"{counted(len(unsupported), 'key')} of {file} ({', '.join(unsupported)})"
        failure = f"no recipe learns the same with {keys}; change or remove that, and convert again"
        return Result({"tool": name, "output": None, **fields}, "\n".join(lines), failure)
    notes = [f"Converted from {file.name}, a configuration of {name}."]
    notes += [f"Changed {key}: {reason}" for key, reason in listed["changed"].items()]
    conversion.draft._replace(notes=notes).write([file], overwrite)
    lines.append(f"Wrote {output}, from a configuration of {name}")
    return Result({"tool": name, "output": str(output), **fields}, "\n".join(lines))


def _section(verdict: str, reasons: dict[str, str]) -> list[str]:
    """Return the lines that list a verdict's keys, of which those with one reason share a line."""
    keys: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        keys.setdefault(reason, []).append(key)
    lines = [one_line(f"  {', '.join(names)}: {reason}") for reason, names in keys.items()]
    return [f"{verdict.capitalize()}:", *lines] if lines else []
