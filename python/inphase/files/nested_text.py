"""Lists and objects that were stored as text, as tables store them."""

import ast
import json
import re
import warnings
from typing import Any

from inphase.runtime.limits import is_too_deep

# Python's parser takes some hundred times the text's size in memory.
_LONGEST_LITERAL = 2**20
# `datasets` and pandas write a list to CSV as NumPy prints it: `[1 -2]`, `array([1, -2])`.
_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*+(?:dtype=[\w'<]+|shape=\([\d, ]*\))"""
    r"|array\(|[\w.+-]++|\S",
    re.DOTALL,
)


def unwrapped(value: Any) -> Any:
    """The value that a string spells in JSON, or in Python as pandas writes it; else the same."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        try:
            parsed = json.loads(value)
        except ValueError:
            parsed = _python_literal(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    return value if is_too_deep(parsed) else parsed


def _python_literal(text: str) -> Any:
    if not text.startswith(("[", "{")) or len(text) > _LONGEST_LITERAL:
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # about escapes that Python does not know
        return json.loads(json.dumps(ast.literal_eval(_with_commas(text))))


def _with_commas(text: str) -> str:
    pieces = []
    follows_value = False
    for token in _TOKEN.findall(text):
        if token.startswith(",") and len(token) > 1:  # an array's type or shape
            continue
        if follows_value and token not in ",:)]}":
            pieces.append(",")
        pieces.append({"array(": "(", "nan": "None"}.get(token, token))
        follows_value = token not in (",", ":", "(", "[", "{", "array(")
    return "".join(pieces)
