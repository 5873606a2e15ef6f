"""Rewrites the parts of a JSON Schema, and makes one stand alone with its references intact."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies")
_WHOLE = "x-whole"  # no keyword, so it constrains nothing


def standalone(part: object, root: Schema) -> Schema:
    """The root's definitions come along, and the rest of it only if a reference leads there."""
    alone = {key: root[key] for key in _DEFINITIONS if key in root} | {"allOf": [part]}
    redirected: Schema = with_each_part(alone, _redirect)
    if redirected == alone:
        return alone
    rest = {key: value for key, value in root.items() if key not in (*_DEFINITIONS, "$id")}
    return redirected | {_WHOLE: with_each_part(rest, _redirect)}


def with_each_part(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy, in which `change` has replaced the schema and each schema within it."""
    if isinstance(schema, list):
        return [with_each_part(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: with_each_part(each, change) for name, each in value.items()}
        elif key not in ("const", "enum"):
            result[key] = with_each_part(value, change)
    return change(result)


def _redirect(part: Schema) -> Schema:
    if isinstance(reference := part.get("$ref"), str):
        start, *steps = reference.split("/")
        if start == "#" and not (steps and steps[0] in _DEFINITIONS):
            part["$ref"] = "/".join([start, _WHOLE, *steps])
    return part
