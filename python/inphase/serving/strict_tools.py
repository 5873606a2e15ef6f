"""Checks the calls of a `strict` tool against its JSON Schema.

jsonschema is slow to import, and few requests need it. It would also match patterns with no limit
of time, so it is never left to.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from inphase.hf.schema_parts import Schema, with_each_part
from inphase.hf.template import Tools
from inphase.runtime.messages import brief
from inphase.serving.requests import Refusal
from inphase.serving.schema_patterns import compile_pattern

_SECONDS_TO_MATCH = 0.25
_AS_WRITTEN = "x-patterns"  # no keyword, so it constrains nothing


def check_schemas(tools: Tools) -> None:
    for function in _strict(tools):
        import jsonschema

        try:
            _validator_class(json.dumps(function.get("parameters") or {}))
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
        return all(_is_valid(arguments, schema) for schema in schemas)
    except (Unresolvable, RecursionError):
        raise Refusal(
            f"the tool {brief(name)} is strict, but a $ref leads out of its schema or in a circle"
        ) from None


def _strict(tools: Tools) -> list[dict[str, Any]]:
    pairs = ((tool, tool["function"]) for tool in tools or ())
    return [function for tool, function in pairs if function.get("strict") or tool.get("strict")]


@lru_cache(maxsize=256)
def _validator_class(text: str) -> Any:
    import jsonschema
    import regex

    schema = json.loads(text)
    kind = jsonschema.Draft202012Validator
    if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
        kind = jsonschema.validators.validator_for(schema, default=kind)
    formats = jsonschema.FormatChecker(())
    formats.checks("regex", raises=regex.error)(
        lambda pattern: not isinstance(pattern, str) or bool(compile_pattern(pattern))
    )
    kind.check_schema(schema, format_checker=formats)
    return jsonschema.validators.extend(kind, {"pattern": _check_pattern})


def _is_valid(arguments: dict[str, Any], schema: Schema) -> bool:
    import referencing

    names = set(_keys_within(arguments))
    bounded = with_each_part(schema, lambda part: _with_matches_listed(part, names))
    # With a registry of its own, it fetches nothing that a `$ref` names.
    validator = _validator_class(json.dumps(schema))(bounded, registry=referencing.Registry())
    return bool(validator.is_valid(arguments))


def _keys_within(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _keys_within(each)


def _with_matches_listed(part: Schema, names: set[str]) -> Schema:
    """Turns each pattern of `patternProperties` into a list of the `names` that it matches."""
    part.pop("$schema", None)  # or this part would go back to the stock validator
    if isinstance(reference := part.get("$ref"), str):
        part["$ref"] = reference.replace("/patternProperties/", f"/{_AS_WRITTEN}/")
    if isinstance(patterns := part.get("patternProperties"), dict):
        part[_AS_WRITTEN], part["patternProperties"] = patterns, {}
        for number, (pattern, schema) in enumerate(patterns.items()):
            if matches := [re.escape(name) for name in names if _matches(pattern, name)]:
                # The comment keeps two patterns apart that match the same names.
                part["patternProperties"][rf"\A(?:{'|'.join(matches)})\Z(?#{number})"] = schema
    return part


def _check_pattern(validator: Any, pattern: str, value: object, schema: Schema) -> Iterator[Any]:
    import jsonschema

    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError("the pattern does not match")


@lru_cache(maxsize=256)  # a stream checks its calls again with each token
def _matches(pattern: str, text: str) -> bool:
    r"""A pattern such as `^(\w+\s?)*$` can backtrack for years on a text that it does not match."""
    try:
        return compile_pattern(pattern).search(text, timeout=_SECONDS_TO_MATCH) is not None
    except TimeoutError:
        return False
