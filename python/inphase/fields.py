"""The fields of a data row: each checked, and brought to one form."""

import json
from decimal import Decimal
from typing import Any

from inphase.files import Record
from inphase.messages import brief
from inphase.template import Message, Tools

# Templates skip a message whose role they do not know, without a word.
_ROLES = ("system", "user", "assistant", "tool")


def token_ids(record: Record, vocab_size: int) -> list[int]:
    ids = record.fields["input_ids"]
    if not isinstance(ids, list) or not ids:
        raise record.error("input_ids", f"must be a list of token ids, got {brief(ids)}")
    for position, token in enumerate(ids):
        if not _is_whole(token) or not 0 <= token < vocab_size:
            raise record.error(
                "input_ids",
                f"has {brief(token)} at index {position}, "
                f"but the model's ids are the whole numbers from 0 to {vocab_size - 1}",
            )
    return [int(token) for token in ids]


def loss_mask(record: Record, length: int) -> list[int]:
    mask = record.fields.get("loss_mask")
    if mask is None:
        return [1] * length
    if not isinstance(mask, list) or any(entry not in (0, 1) for entry in mask):
        raise record.error("loss_mask", f"must be a list of 0 and 1, got {brief(mask)}")
    if len(mask) != length:
        raise record.error("loss_mask", f'has {len(mask)} entries, but "input_ids" has {length}')
    return [int(entry) for entry in mask]


def max_new_tokens(record: Record) -> int | None:
    limit = record.fields.get("max_new_tokens")
    if limit is None:
        return None
    if not _is_whole(limit) or limit < 1:
        raise record.error("max_new_tokens", f"must be a whole number from 1, got {brief(limit)}")
    return int(limit)


def metadata(record: Record) -> dict[str, Any]:
    value = _unwrapped(record.fields.get("metadata"))
    if value is not None and not isinstance(value, dict):
        raise record.error("metadata", f"must be an object, got {brief(value)}")
    return value or {}


def tools(record: Record) -> Tools:
    value = _unwrapped(record.fields.get("tools"))
    if not value:
        return None
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise record.error("tools", f"must be a list of objects, got {brief(value)}")
    return value


def messages(record: Record, field: str) -> list[Message]:
    value = record.fields[field]
    if not isinstance(value, list) or not value:
        raise record.error(field, f"must be a list of messages, got {brief(value)}")
    return [_message(record, field, number, item) for number, item in enumerate(value, start=1)]


def label_text(label: object) -> str | None:
    """A label as a model would write it, or None if it is neither text nor a number."""
    if isinstance(label, bool):
        return json.dumps(label)
    if isinstance(label, float):
        return str(int(label)) if label.is_integer() else format(Decimal(repr(label)), "f")
    return str(label) if isinstance(label, str | int) else None


def _message(record: Record, field: str, number: int, message: object) -> Message:
    def refuse(needs: str, got: object) -> Exception:
        return record.error(field, f"message {number} needs {needs}, got {brief(got)}")

    if not isinstance(message, dict):
        raise refuse('to be an object with "role" and "content"', message)
    if message.get("role") not in _ROLES:
        raise refuse(f'a "role" out of {", ".join(_ROLES)}', message.get("role", message))
    # Tables give every message every key, and templates ask whether a key is present.
    cleaned = {key: value for key, value in message.items() if value is not None}
    content = cleaned.get("content", "" if cleaned.get("tool_calls") else None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise refuse('text as its "content"', content)
    cleaned["content"] = content
    calls = cleaned.pop("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise refuse('a list of objects as its "tool_calls"', calls)
    if calls:
        cleaned["tool_calls"] = [_tool_call(call) for call in calls]
    return cleaned


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has the arguments as a JSON string, where templates expect an object."""
    if isinstance(call.get("function"), dict):
        return {**call, "function": _tool_call(call["function"])}
    return {**call, "arguments": _unwrapped(call["arguments"])} if "arguments" in call else call


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _unwrapped(value: Any) -> Any:
    """The value of JSON that was stored inside a string, as tables store nested fields."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        return value
