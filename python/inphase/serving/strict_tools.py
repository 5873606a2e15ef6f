"""A tool that is `strict` is only ever called with arguments that fit its schema.

jsonschema is slow to import, and few requests need it.
"""

import json
from functools import lru_cache
from typing import Any

from inphase.hf.template import Tools
from inphase.runtime.messages import brief
from inphase.serving.requests import Refusal


def check_schemas(tools: Tools) -> None:
    for function in _strict(tools):
        import jsonschema

        try:
            _validator(json.dumps(function.get("parameters") or {}))
        except jsonschema.SchemaError as error:
            raise Refusal(
                f"the tool {brief(function['name'])} is strict, but its parameters are no JSON "
                f"Schema: {brief(error.message)}"
            ) from None


def fits(name: str, arguments: dict[str, Any], tools: Tools) -> bool:
    schemas = [each.get("parameters") or {} for each in _strict(tools) if each["name"] == name]
    if not schemas:
        return True
    from referencing.exceptions import Unresolvable

    try:
        return all(_validator(json.dumps(schema)).is_valid(arguments) for schema in schemas)
    except (Unresolvable, RecursionError):
        raise Refusal(
            f"the tool {brief(name)} is strict, but a $ref leads out of its schema or in a circle"
        ) from None


def _strict(tools: Tools) -> list[dict[str, Any]]:
    pairs = ((tool, tool["function"]) for tool in tools or ())
    return [function for tool, function in pairs if function.get("strict") or tool.get("strict")]


@lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    import jsonschema
    import referencing

    schema = json.loads(text)
    kind = jsonschema.Draft202012Validator
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        kind = jsonschema.validators.validator_for(schema, default=kind)
    kind.check_schema(schema)
    # With a registry of its own, it fetches nothing that a `$ref` names.
    return kind(schema, registry=referencing.Registry())
