"""Reads a call's arguments as the types that its tool's JSON Schema gives them."""

import json
import math
from collections.abc import Iterator
from typing import Any

from inphase.files import unwrapped
from inphase.hf.template import Tools

Schema = dict[str, Any]
# By how a type's name begins, as tools also say `int64`, `float` and `List[str]`.
_TYPES: dict[tuple[str, ...], tuple[type, ...]] = {
    ("str", "text", "char", "varchar", "enum"): (str,),
    ("int", "uint", "long", "short", "unsigned"): (int,),
    ("num", "float", "double"): (int, float),
    ("bool",): (bool,),
    ("null", "none"): (type(None),),
    ("object", "dict"): (dict,),
    ("arr", "list", "tuple", "sequence"): (list,),
}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def _finite(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


# JSON has no NaN or infinity, so these stay text.
DECODER = json.JSONDecoder(parse_constant=str, parse_float=_finite, strict=False)


def from_json(text: str) -> Any:
    """Also of a Python literal, which models write now and then. Else the text itself."""
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        literal = unwrapped(text) if text.lstrip().startswith(("[", "{")) else text
        return text if isinstance(literal, str) else DECODER.decode(json.dumps(literal))


class Parameters:
    """One function's. Qwen's XML writes every value as text, so only these tell 7 from "7"."""

    def __init__(self, tools: Tools, function: str) -> None:
        listed = (tool.get("function") for tool in tools or ())
        own = next((f for f in listed if isinstance(f, dict) and f.get("name") == function), {})
        self._root = own.get("parameters")

    def __contains__(self, name: str) -> bool:
        return any(name in _object(each.get("properties")) for each in self._branches(self._root))

    def listed(self) -> tuple[Schema, set[str]]:
        """Each parameter's schema, and the names of those that a call must have."""
        wholes = list(self._branches(self._root))
        properties = {k: v for each in wholes for k, v in _object(each.get("properties")).items()}
        lists = (each["required"] for each in wholes if isinstance(each.get("required"), list))
        return properties, {str(name) for names in lists for name in names}

    def text_choices(self, name: str) -> list[str] | None:
        """None if the parameter is no string, and empty if it may be any string."""
        schemas = list(self._branches(self.listed()[0][name]))
        types = {kind for each in schemas for kind in _types_of(each)}
        if types and str not in types:
            return None
        if any(str in _types_of(each) and not _choices(each) for each in schemas):
            return []
        return [choice for each in schemas for choice in _choices(each) if isinstance(choice, str)]

    def typed(self, name: str, text: str) -> Any:
        wholes = list(self._branches(self._root))
        stated = [_object(each.get("properties")).get(name) for each in wholes]
        if name not in self:
            stated = [each.get("additionalProperties") for each in wholes]
        schemas = list(self._branches(stated))
        types = {kind for each in schemas for kind in _types_of(each)}
        if not types - {str} or any(text in _choices(each) for each in schemas):
            return text
        word = text.strip().lower()
        value = _WORDS[word] if word in _WORDS else from_json(text)
        if word == "none" and text.strip() != "None" and str in types:
            return text  # templates write a null as Python does, and "none" is a common word
        if type(value) in types - {str}:
            return value
        if str in types:
            return text
        if bool in types and word in ("0", "1"):
            return word == "1"
        return int(word) if int in types and word.isdecimal() and len(word) < 20 else value

    def _branches(self, start: Any) -> Iterator[Schema]:
        """A schema, and all that it refers to or combines. References may form a cycle."""
        waiting, seen = [start], set()
        while waiting:
            schema = waiting.pop()
            if id(schema) in seen or not isinstance(schema, dict | list):
                continue
            seen.add(id(schema))
            if isinstance(schema, list):
                waiting += schema
                continue
            yield schema
            waiting += map(schema.get, ("anyOf", "oneOf", "allOf"))
            waiting.append(self._referred(schema.get("$ref")))

    def _referred(self, reference: object) -> Any:
        """Only within the tool's own schema: nothing is fetched."""
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        found = self._root
        for step in reference.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            holder = {str(n): x for n, x in enumerate(found)} if isinstance(found, list) else found
            found = _object(holder).get(key)
        return found


def _object(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _choices(schema: Schema) -> list[Any]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    return [*listed, *([schema["const"]] if "const" in schema else [])]


def _types_of(schema: Schema) -> set[type]:
    stated = schema.get("type") or []
    names = [
        str(name).strip().lower() for name in (stated if isinstance(stated, list) else [stated])
    ]
    types = {type(choice) for choice in _choices(schema)}
    for starts, kinds in _TYPES.items():
        types.update(kinds if any(name.startswith(starts) for name in names) else ())
    if not names:
        types.update(kind for key, kind in (("properties", dict), ("items", list)) if key in schema)
    if schema.get("nullable") is True:
        types.add(type(None))
    return types
