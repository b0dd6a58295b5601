"""--set KEY=VALUE, whose value is YAML unless the key holds prose or a name, and --try."""

from collections.abc import Sequence
from typing import Any

from engine.errors import InputError
from entrenar.recipe import yaml_text
from entrenar.recipe.origins import Override
from entrenar.recipe.schema import FILE_KEYS, MODEL_KEYS


def parse_override(text: str) -> Override:
    """Return the override that the value of one --set flag spells."""
    key, equals, value = text.partition("=")
    flag = f"--set {text}"
    if not key or not equals:
        raise InputError(f"{flag}: expected key.path=value")
    is_prose = key.endswith((".system", ".extract")) or " #" in value
    if is_prose and value != "null" and not value.startswith(("'", '"', "[", "{")):
        return Override(key, value, flag)
    try:
        parsed = yaml_text.parse(value, flag)[0]
    except InputError as error:
        raise InputError(f"{flag}: {error.message}") from None
    is_name = key in (*FILE_KEYS, *MODEL_KEYS, "model", "model.revision", "data.train", "data.test")
    is_switch = key == "data.chat_template" and isinstance(parsed, bool)
    looks_like_number = is_name and not is_switch and isinstance(parsed, int | float)
    return Override(key, value if looks_like_number else parsed, flag)


def parse_tries(texts: Sequence[str]) -> dict[str, list[Any]]:
    """Return the values that --try flags list for their keys, each as the items of a YAML list."""
    tries: dict[str, list[Any]] = {}
    for text in texts:
        key, _, values = text.partition("=")
        if not key or not values.strip():
            raise InputError(f"--try {text}: expected key.path=value,value")
        try:
            tries.setdefault(key, []).extend(yaml_text.parse(f"[{values}]", "--try")[0])
        except InputError as error:
            raise InputError(f"--try {text}: {error.message}") from None
    return tries
