"""--set KEY=VALUE, whose value is YAML unless the key holds prose or a name."""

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
    is_name = key in (*FILE_KEYS, *MODEL_KEYS, "model", "model.revision", "data.train")
    is_switch = key == "data.chat_template" and isinstance(parsed, bool)
    looks_like_number = is_name and not is_switch and isinstance(parsed, int | float)
    return Override(key, value if looks_like_number else parsed, flag)
