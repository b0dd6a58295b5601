"""The recipe's keys as JSON Schema, short forms included."""

import re
from typing import Any, cast

from engine.data.formats.row_formats import FIELDS, FORMATS
from engine.passes.policies import NAMED_POLICIES
from entrenar.metrics import BUILT_IN_METRICS, SAME_ANSWERS
from entrenar.recipe.evaluation import RUN_METRICS
from entrenar.recipe.schema import EXPORT_TYPES, SHORT_FORMS, Recipe
from entrenar.recipe.sections import FUNCTION, NUMBER, WHOLE
from entrenar.tasks import TASKS, VALIDATION_METRICS

DIALECT = "https://json-schema.org/draft/2020-12/schema"
_VERBATIM = ("default", "propertyNames")


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    sections, top = schema["$defs"], schema["properties"]

    def key(section: str, name: str) -> dict[str, Any]:
        return cast(dict[str, Any], sections[section]["properties"][name])

    task_keys = sections["Task"]["properties"]
    for task in TASKS.values():
        sections |= (own := task.model_json_schema()).get("$defs", {})
        for name, form in own["properties"].items():
            is_new = task_keys.get(name, form) == form
            task_keys[name] = form if is_new else {"anyOf": [task_keys[name], form]}
    task_keys["name"] = {"type": "string", "enum": list(TASKS), "default": next(iter(TASKS))}

    # What our own validators check, pydantic cannot see.
    key("CheckpointPolicy", "name")["enum"] = ["auto", *NAMED_POLICIES]
    key("Export", "type")["enum"] = list(EXPORT_TYPES)
    key("Source", "format")["enum"] = [*FORMATS, None]
    key("Metric", "reference")["anyOf"] = [{"enum": list(BUILT_IN_METRICS)}, {"pattern": FUNCTION}]
    metrics = [*VALIDATION_METRICS, *BUILT_IN_METRICS]
    key("Training", "best_metric")["examples"] = metrics  # it may also be a user's
    of_exports = [f"{kind}.{x}" for kind in EXPORT_TYPES for x in (*metrics, SAME_ANSWERS)]
    gates = {"propertyNames": {"enum": [*RUN_METRICS, *metrics, *of_exports]}}
    schema["if"] = {"required": ["eval"], "properties": {"eval": {"required": ["metrics"]}}}
    schema["else"] = {"properties": {"gates": gates}}
    for section in ("Source", "Data"):
        key(section, "columns")["propertyNames"] = {"enum": list(FIELDS)}

    short_forms = {top[name]["$ref"].rpartition("/")[2]: x for name, x in SHORT_FORMS.items()}
    short_forms |= {"Source": "path", "Teacher": "path", "Reward": "name"}
    short_forms |= {"Metric": "reference", "Export": "type"}
    for section, name in short_forms.items():
        sections[section] = {"anyOf": [{**key(section, name), "type": "string"}, sections[section]]}
    for name in top.keys() - {*schema["required"], "device", "output"}:
        top[name] = {"anyOf": [top[name], {"enum": [None, *[True] * (name == "lora")]}]}
    return {"$schema": DIALECT, **_with_spellings(schema), "title": "entrenar recipe"}


def _with_spellings(node: Any) -> Any:
    """Return a part of the schema that also admits what `sections.respelled` accepts."""
    if isinstance(node, list):
        return list(map(_with_spellings, node))
    if not isinstance(node, dict):
        return node
    node = {key: x if key in _VERBATIM else _with_spellings(x) for key, x in node.items()}
    if "oneOf" in node:  # the alternatives may now overlap
        node["anyOf"] = node.pop("oneOf")
    choices = node.get("enum", [node["const"]] if "const" in node else [])
    match node.get("type"):
        case "array" if node.get("minItems", 0) < 2 and node.get("items"):
            other = node["items"]
        case "integer" | "number" as kind:
            other = {"type": "string", "pattern": WHOLE if kind == "integer" else NUMBER}
        case "boolean":
            other = _any_case(choices or [True, False])
        case _ if any(isinstance(x, str) for x in choices):
            other = _any_case([x for x in choices if x is not None])
        case _:
            return node
    kept = {key: node[key] for key in ("title", "default") if key in node}
    return kept | {"anyOf": [node, other]}


def _any_case(choices: list[Any]) -> dict[str, str]:
    """Return a pattern for the choices in any case, as JSON Schema has no flag for that."""
    words = "|".join(map(str, choices)).lower()
    letters = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", words)
    return {"type": "string", "pattern": f"^({letters})$"}
