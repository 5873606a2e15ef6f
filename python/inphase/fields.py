"""The fields of a data row: each checked, and brought to one form."""

import json
from decimal import Decimal
from typing import Any

from inphase.files import Record, unwrapped
from inphase.messages import brief
from inphase.template import Tools


def token_ids(record: Record, vocab_size: int) -> list[int]:
    ids = unwrapped(record.fields["input_ids"])
    if not isinstance(ids, list) or not ids:
        raise record.error("input_ids", f"must be a list of token ids, got {brief(ids)}")
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
        return ids
    tokens = []
    for position, given in enumerate(ids):
        token = _whole_number(given)
        if token is None or not 0 <= token < vocab_size:
            raise record.error(
                "input_ids",
                f"has {brief(given)} at index {position}, "
                f"but the model's ids are the whole numbers from 0 to {vocab_size - 1}",
            )
        tokens.append(token)
    return tokens


def loss_mask(record: Record, length: int) -> list[int]:
    mask = unwrapped(record.fields.get("loss_mask"))
    if mask is None:
        return [1] * length
    if not isinstance(mask, list) or sum(map(mask.count, (0, 1, "0", "1"))) != len(mask):
        raise record.error("loss_mask", f"must be a list of 0 and 1, got {brief(mask)}")
    if len(mask) != length:
        raise record.error("loss_mask", f'has {len(mask)} entries, but "input_ids" has {length}')
    return list(map(int, mask))


def max_new_tokens(record: Record) -> int | None:
    given = record.fields.get("max_new_tokens")
    if given is None or given == "":
        return None
    limit = _whole_number(given)
    if limit is None or limit < 1:
        raise record.error("max_new_tokens", f"must be a whole number from 1, got {brief(given)}")
    return limit


def metadata(record: Record) -> dict[str, Any]:
    value = unwrapped(record.fields.get("metadata"))
    if value is not None and not isinstance(value, dict):
        raise record.error("metadata", f"must be an object, got {brief(value)}")
    return value or {}


def verl_metadata(record: Record) -> dict[str, Any]:
    """What verl hands to a reward besides the label."""
    extra = unwrapped(record.fields.get("extra_info"))
    if not isinstance(extra, dict):
        extra = {} if extra is None else {"extra_info": extra}
    if "data_source" in record.fields:
        return {"data_source": record.fields["data_source"], **extra}
    return extra


def optional_text(record: Record, field: str) -> str:
    value = record.fields.get(field)
    text = "" if value is None else label_text(value)
    if text is None:
        raise record.error(field, f"must be some text, got {brief(value)}")
    return text if text.strip() else ""


def nested(fields: dict[str, Any], path: str) -> Any:
    """The value at `reward_model.ground_truth` or `answers.0`, or None."""
    value: Any = fields
    for key in path.split("."):
        value = unwrapped(value)
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def tools(record: Record) -> Tools:
    value = unwrapped(record.fields.get("tools"))
    if not value:
        return None
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise record.error("tools", f"must be a list of objects, got {brief(value)}")
    return value


def label_text(label: object) -> str | None:
    """A label as a model would write it, or None if it is neither text nor a number."""
    if isinstance(label, str):
        return label
    if isinstance(label, bool):
        return json.dumps(label)
    if isinstance(label, float):
        return str(int(label)) if label.is_integer() else format(Decimal(repr(label)), "f")
    return str(label) if isinstance(label, int) else None


def _whole_number(value: object) -> int | None:
    """Also of `3.0` and `"3"`, as other programs write it."""
    if isinstance(value, str):
        value = unwrapped(value)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    return None
