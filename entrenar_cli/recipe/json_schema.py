"""The recipe's keys as JSON Schema, short forms included."""

from typing import Any, cast

from engine.data.shapes import FIELDS, FORMATS
from engine.passes.policies import NAMED
from entrenar_cli.recipe.schema import EXPORT_TYPES, METRICS, SHORT_FORMS, Recipe
from entrenar_cli.recipe.task import VALIDATION_METRICS

DIALECT = "https://json-schema.org/draft/2020-12/schema"


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    sections, top = schema["$defs"], schema["properties"]

    def key(section: str, name: str) -> dict[str, Any]:
        return cast(dict[str, Any], sections[section]["properties"][name])

    # What our own validators check, pydantic cannot see.
    key("CheckpointPolicy", "name")["enum"] = ["auto", *NAMED]
    key("Export", "type")["enum"] = list(EXPORT_TYPES)
    key("Source", "format")["enum"] = [*FORMATS, None]
    key("Training", "best_metric")["enum"] = list(VALIDATION_METRICS)
    top["gates"]["propertyNames"] = {"enum": list(METRICS)}
    for section in ("Source", "Data"):
        key(section, "columns")["propertyNames"] = {"enum": list(FIELDS)}

    short_forms = {top[name]["$ref"].rpartition("/")[2]: x for name, x in SHORT_FORMS.items()}
    for section, name in (
        short_forms | {"Source": "path", "Reward": "name", "Export": "type"}
    ).items():
        sections[section] = {"anyOf": [{**key(section, name), "type": "string"}, sections[section]]}
    for name in top.keys() - {*schema["required"], "device", "output"}:
        top[name] = {"anyOf": [top[name], {"enum": [None, *[True] * (name == "lora")]}]}
    return {"$schema": DIALECT, **schema, "title": "entrenar recipe"}
