"""The files in which a Hugging Face folder keeps its named chat templates."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from engine.errors import InputError
from engine.formats.files import read_json, write_json
from engine.formats.text import read_text

DEFAULT, TOOL_USE = "default", "tool_use"
TEMPLATE, OTHERS = "chat_template.jinja", "additional_chat_templates"
TOKENIZER_CONFIG, PROCESSOR_TEMPLATE = "tokenizer_config.json", "chat_template.json"


def read_templates(folder: Path) -> tuple[dict[str, str], Path] | None:
    """Return the templates by name and the default's file, with transformers' precedence."""
    files = {path.stem: path for path in sorted((folder / OTHERS).glob("*.jinja"))}
    files |= {DEFAULT: folder / TEMPLATE} if (folder / TEMPLATE).exists() else {}
    sources = {name: read_text(path) for name, path in files.items()}
    if DEFAULT in files:
        return sources, files[DEFAULT]
    for path in filter(Path.exists, (folder / TOKENIZER_CONFIG, folder / PROCESSOR_TEMPLATE)):
        if DEFAULT in (listed := _json_templates(path)):
            return listed | sources, path
    return None


def write_templates(folder: Path, sources: Mapping[str, str]) -> None:
    """Replace a folder's template files, including a processor's chat_template.json if any."""
    (folder / TEMPLATE).unlink(missing_ok=True)
    shutil.rmtree(folder / OTHERS, ignore_errors=True)
    for name, source in sources.items():
        path = folder / (TEMPLATE if name == DEFAULT else f"{OTHERS}/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(source, encoding="utf-8")
    if (legacy := folder / PROCESSOR_TEMPLATE).exists():
        legacy.unlink()
        if list(sources) == [DEFAULT]:  # transformers refuses this file beside named templates
            write_json(legacy, {"chat_template": sources[DEFAULT]})


def _json_templates(path: Path) -> dict[str, str]:
    """Read the `chat_template` of a JSON file, which is one template or a list of named ones."""
    value = read_json(path).get("chat_template") or {}
    try:
        if isinstance(value, list):
            value = {entry["name"]: entry["template"] for entry in value}
        sources = {DEFAULT: value} if isinstance(value, str) else dict(value)
        if all(Path(name).name == name and isinstance(x, str) for name, x in sources.items()):
            return sources
    except (LookupError, TypeError, ValueError):
        pass
    raise InputError("chat_template must be a string, or a list of plainly named templates", path)
