"""The fields of a data row: each checked, and brought to one form."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from inphase.files import Record, unwrapped
from inphase.files.field_names import TOOLS
from inphase.hf.template import Tools
from inphase.runtime.messages import brief

# From a row's label and metadata to the check of the label's text, if the row needs such a text.
# Both raise InputError for a row that cannot be graded, and are quick.
LabelRule = Callable[[Any, dict[str, Any]], Callable[[str], None] | None]


def token_ids(record: Record, vocab_size: int) -> list[int]:
    ids = unwrapped(record.fields["input_ids"])
    if not isinstance(ids, list) or not ids:
        raise record.error("input_ids", f"must be a list of token ids, got {described(ids)}")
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


def described(value: object) -> str:
    """A value that should have been a list, with the cause if NumPy's printing cut it short."""
    is_cut = isinstance(value, str) and value.startswith("[") and " ... " in value
    cause = " (values were left out when the table was written; use JSON Lines or Parquet)"
    return brief(value) + cause * is_cut


def segments(record: Record, field: str) -> list[tuple[str, float]]:
    """Of a text, or of axolotl's list of texts that are each trained or not."""
    if field != "segments":
        text = label_text(record.fields[field])
        if not text or not text.strip():
            raise record.error(field, f"must be some text, got {brief(record.fields[field])}")
        return [(text, 1)]
    value = unwrapped(record.fields[field])
    if not isinstance(value, list) or not value or not all(map(_is_segment, value)):
        problem = (
            f'must be objects with a "text" and a "label" of true or false, got {brief(value)}'
        )
        raise record.error(field, problem)
    return [(each["text"], float(each["label"])) for each in value]


def template_variables(record: Record) -> dict[str, Any]:
    given = unwrapped(record.fields.get("chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise record.error("chat_template_kwargs", f"must be an object, got {brief(given)}")
    variables = {name: value for name, value in given.items() if value is not None}
    for name in ("enable_thinking", "continue_final_message"):
        if (switch := record.fields.get(name)) is not None:
            word = str(switch).strip().lower()
            if word not in ("true", "false", "1", "0"):
                raise record.error(name, f"must be true or false, got {brief(switch)}")
            variables[name] = word in ("true", "1")
    if effort := optional_text(record, "reasoning_effort"):
        variables["reasoning_effort"] = effort
    return variables


def choices(record: Record, field: str) -> dict[str, str] | None:
    """By their letters, from a list, an object, or ARC's two lists. None if they are one text."""
    value = unwrapped(record.fields[field])
    if isinstance(value, dict) and isinstance(value.get("label"), list):
        texts = value["text"] if isinstance(value.get("text"), list) else []
        value = dict(zip(map(str, value["label"]), texts, strict=False)) or value
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        value = dict(zip(ascii_uppercase, value, strict=False))
    if not isinstance(value, dict) or any(len(letter) != 1 for letter in value):
        return None
    found = {letter: label_text(text) for letter, text in value.items() if text is not None}
    return None if None in found.values() else {k: str(text) for k, text in found.items()}


def choices_text(listed: dict[str, str], question: str) -> str:
    """A line for each, unless the question lists them. It may well name them all in passing."""
    marked = [re.match(rf"\(?{re.escape(letter)}[).:]", text) for letter, text in listed.items()]
    is_listed = all(marked) or all(
        re.search(rf"(?m)(\b{re.escape(letter)}[).:]|^\W*\d*\W)\s*{re.escape(text)}", question)
        for letter, text in listed.items()
    )
    if is_listed and all(text in question for text in listed.values()):
        return ""
    return "\n".join(text if all(marked) else f"{key}. {text}" for key, text in listed.items())


def context_text(record: Record, field: str) -> str:
    """One text, or a list of passages."""
    value = record.fields[field]
    if field != "input" and isinstance(value, str) and value.startswith(("['", '["', "[]")):
        value = unwrapped(value)
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    if value is not None and label_text(value) is None:
        raise record.error(
            field,
            f"must be some text, as it is part of the prompt, got {brief(value)}; "
            "if it is not, rename the field",
        )
    return optional_text(record, field)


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
    name = next((name for name in TOOLS if record.fields.get(name) is not None), "tools")
    value = unwrapped(record.fields.get(name))
    if not value:
        return None
    listed: list[Any] = list(map(_schema, value)) if isinstance(value, list) else [None]
    if all(isinstance(tool, dict) and (name == "tools" or "name" in tool) for tool in listed):
        return listed
    if name == "tools":
        raise record.error(name, f"must be a list of objects, got {brief(value)}")
    return None  # "functions" also names source code in sets for programming


def tool_names(listed: Tools) -> list[str]:
    functions = (tool.get("function", tool) for tool in listed or ())
    return [str(each.get("name", "")) if isinstance(each, dict) else "" for each in functions]


def label_text(label: object) -> str | None:
    """A label as a model would write it, or None if it is neither text nor a number."""
    if isinstance(label, str):
        return label
    if isinstance(label, bool):
        return json.dumps(label)
    if isinstance(label, float):
        return str(int(label)) if label.is_integer() else format(Decimal(repr(label)), "f")
    return str(label) if isinstance(label, int) else None


def _schema(given: Any) -> Any:
    """In a table, `datasets` writes as JSON text the objects whose keys differ from row to row."""
    value = unwrapped(given)
    if not isinstance(value, dict):
        return given
    return {
        key: _schema(item) if key in ("function", "parameters", "properties") else item
        for key, item in value.items()
    }


def _is_segment(value: object) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("text"), str)
        and value.get("label") in (0, 1)
    )


def _whole_number(value: object) -> int | None:
    """Accepts `3.0` and `"3"` too, which other programs write."""
    if isinstance(value, str):
        value = unwrapped(value)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    return None
