"""Undoes what Arrow does to nested objects: each gets the other objects' keys, as nulls.

`datasets` writes those nulls to JSON and CSV too, where they would end up in the model's text as
arguments that no call had. A row that was written by hand may mean its nulls, so they are dropped
only from a row that shows the signs of having been filled.
"""

from collections.abc import Iterator
from typing import Any

_MAY_BE_NULL_IN_A_SCHEMA = ("default", "const")


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def is_filled(chats: list[Any], tools: Any) -> bool:
    if _has_stray_null(tools) or any(map(_chat_is_filled, chats)):
        return True
    return bool(tools) and any(_has_stray_argument(call, tools) for call in _functions(chats))


def _functions(value: Any) -> Iterator[dict[str, Any]]:
    """Of all the calls or tools within a value."""
    if isinstance(value, list):
        for item in value:
            yield from _functions(item)
    elif isinstance(value, dict):
        if isinstance(function := value.get("function", value), dict) and "role" not in value:
            yield function
        yield from _functions(value.get("tool_calls"))


def _has_stray_argument(call: dict[str, Any], tools: Any) -> bool:
    """A null for a parameter that the tool does not have."""
    if not isinstance(arguments := call.get("arguments"), dict):
        return False
    nulls = {key for key, value in arguments.items() if value is None}
    schemas = (x.get("parameters") for x in _functions(tools) if x.get("name") == call.get("name"))
    declared = (each.get("properties") for each in schemas if isinstance(each, dict))
    return bool(nulls) and any(isinstance(each, dict) and nulls - each.keys() for each in declared)


def _chat_is_filled(chat: Any) -> bool:
    if not isinstance(chat, list) or len(chat) < 2:
        return False
    if not all(isinstance(each, dict) and each.keys() == chat[0].keys() for each in chat):
        return False
    values = (value for message in chat for value in message.values())
    return any(value is None or _parts_are_filled(value) for value in values)


def _parts_are_filled(parts: Any) -> bool:
    return isinstance(parts, list) and any(
        isinstance(part, dict) and None in part.values() for part in parts
    )


def _has_stray_null(schema: Any) -> bool:
    if isinstance(schema, list):
        return any(map(_has_stray_null, schema))
    return isinstance(schema, dict) and any(
        value is None or _has_stray_null(value)
        for key, value in schema.items()
        if key not in (*_MAY_BE_NULL_IN_A_SCHEMA, "examples")
    )
