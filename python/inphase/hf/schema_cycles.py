"""Finds the references of a JSON Schema that recurse with no way out.

llguidance compiles these. A reply that reaches one then has no token to take, or never ends.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties")
_MANY_SCHEMAS = ("properties", "patternProperties", "prefixItems", "allOf", "anyOf", "oneOf")


def endless_reference(root: Schema) -> str | None:
    """A `$ref` that a reply can reach, and whose target no finite value fits."""
    parts: dict[int, Schema] = {}  # by identity, as are the next two
    unmet: dict[int, set[int]] = {}
    meets: dict[int, list[tuple[int, int]]] = defaultdict(list)
    unseen: list[object] = [root]
    while unseen:
        if not isinstance(part := unseen.pop(), dict) or id(part) in parts:
            continue
        parts[id(part)], unmet[id(part)] = part, set()
        unseen += [_target(part, root), *(part.get(key) for key in _ONE_SCHEMA)]
        unseen += [each for key in _MANY_SCHEMAS for each in _members(part.get(key))]
        for need, choices in enumerate(_needs(part, root)):
            if choices and all(isinstance(choice, dict) for choice in choices):
                unmet[id(part)].add(need)
                for choice in choices:
                    meets[id(choice)].append((id(part), need))

    finite = [key for key, needs in unmet.items() if not needs]
    while finite:
        for whole, need in meets.pop(finite.pop(), []):
            unmet[whole].discard(need)
            if not unmet[whole]:
                finite.append(whole)
    return next((x["$ref"] for x in parts.values() if unmet.get(id(_target(x, root)))), None)


def _needs(part: Schema, root: Schema) -> Iterator[list[object]]:
    """Lists of schemas. The part has a finite value only if one schema of each list has."""
    yield [_target(part, root)]
    yield from ([each] for each in _members(part.get("allOf")))
    yield from (_members(part.get(key)) for key in ("anyOf", "oneOf"))
    if part.get("type") == "object" and isinstance(properties := part.get("properties"), dict):
        yield from ([properties.get(str(name))] for name in _members(part.get("required")))
    if part.get("type") == "array" and isinstance(least := part.get("minItems"), int):
        items = [*_members(part.get("prefixItems")), part.get("items")]
        yield from ([each] for each in items[: max(least, 0)])


def _target(part: Schema, root: Schema) -> object:
    """Where the part's JSON pointer leads. Other kinds of reference are left to llguidance."""
    reference = part.get("$ref")
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list) and step.isdecimal() and len(step) < 10:
            found = found[int(step)] if int(step) < len(found) else None
        elif isinstance(found, dict):
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return found


def _members(group: object) -> list[object]:
    if isinstance(group, dict):
        return list(group.values())
    return group if isinstance(group, list) else []
