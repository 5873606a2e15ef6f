"""Parses JSON strictly, with errors that say where."""

import json
from pathlib import Path
from typing import Any

from inphase._engine import InputError
from inphase.files.text import read_text
from inphase.runtime.limits import TOO_DEEP, is_too_deep
from inphase.runtime.messages import brief, printable


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: {syntax_fault(error, error.colno)}") from None
    except RecursionError:
        raise InputError(f"{path}:1: the JSON is {TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{path}:1: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}:1: expected a JSON object, got {brief(value)}")
    if is_too_deep(value):
        raise InputError(f"{path}:1: the JSON is {TOO_DEEP}")
    return value


def syntax_fault(error: json.JSONDecodeError, column: int) -> str:
    rest = error.doc[error.pos : error.pos + 200].partition("\n")[0]
    found = f", found {brief(rest)}" if rest else ""
    return f"not valid JSON: {error.msg.removesuffix(' at')} at column {column}{found}"


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise ValueError(f'"{printable(key)}" is given twice, with different values')
    return fields


# pandas writes a missing value as NaN.
DECODER = json.JSONDecoder(
    object_pairs_hook=without_repeats,
    parse_constant=lambda name: None if name == "NaN" else float(name),
)
