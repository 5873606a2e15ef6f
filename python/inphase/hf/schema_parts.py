"""Makes a part of a JSON Schema stand alone, with its references leading where they did."""

from typing import Any

Schema = dict[str, Any]

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = (*_DEFINITIONS, "properties", "patternProperties")
_WHOLE = "x-whole"  # no keyword, so it constrains nothing


def standalone(part: object, root: Schema) -> Schema:
    """The root's definitions come along, and the rest of it only if a reference leads there."""
    alone = {key: root[key] for key in _DEFINITIONS if key in root} | {"allOf": [part]}
    redirected: Schema = _redirected(alone)
    if redirected == alone:
        return alone
    rest = {key: value for key, value in root.items() if key not in (*_DEFINITIONS, "$id")}
    return redirected | {_WHOLE: _redirected(rest)}


def _redirected(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_redirected(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str):
            start, *steps = value.split("/")
            if start == "#" and not (steps and steps[0] in _DEFINITIONS):
                result[key] = "/".join([start, _WHOLE, *steps])
        elif key in _BY_NAME and isinstance(value, dict):
            result[key] = {name: _redirected(each) for name, each in value.items()}
        elif key not in ("const", "enum"):
            result[key] = _redirected(value)
    return result
