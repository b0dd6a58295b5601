"""Chat templates as GGUF metadata."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from engine.formats.template_files import DEFAULT
from engine.formats.tokenizer import SavedTemplate

KEY, NAMES = "tokenizer.chat_template", "tokenizer.chat_templates"
GUARD = re.compile(r"\A(\{%- set (\w+) = explicit_\2 %\}\n)+")


def template_metadata(template: SavedTemplate, guarded: Collection[str]) -> dict[str, Any]:
    """Return a chat template as GGUF metadata.

    Each `guarded` variable x ignores the value that llama-server passes, and is set by explicit_x.
    """
    guard = "".join(f"{{%- set {name} = explicit_{name} %}}\n" for name in guarded)
    sources = {re.sub(r"[^A-Za-z0-9]", "_", k): guard + x for k, x in template.sources.items()}
    metadata: dict[str, Any] = {KEY: sources.pop(DEFAULT)}
    metadata |= {f"{KEY}.{name}": source for name, source in sources.items()}
    return metadata | ({NAMES: list(sources)} if sources else {})


def read_template(metadata: Mapping[str, Any], file: Path) -> SavedTemplate | None:
    sources = {
        key.removeprefix(KEY)[1:] or DEFAULT: GUARD.sub("", str(source))
        for key, source in metadata.items()
        if f"{key}.".startswith(f"{KEY}.")
    }
    return SavedTemplate.of(sources, file) if sources.get(DEFAULT) else None
