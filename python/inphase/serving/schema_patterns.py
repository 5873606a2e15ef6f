"""A JSON Schema's patterns, which are in JavaScript's dialect.

There `$` does not match before a last newline, and digits and word characters are ASCII's.
"""

import re
from typing import Any

_RANGES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "A-Z_a-z0-9",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
}
_OUTSIDE_A_CLASS = {
    **{escape: f"[{ranges}]" for escape, ranges in _RANGES.items()},
    "$": r"\Z",
    ".": r"[^\n\r\u2028\u2029]",
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    "[]": "(?!)",
    "[^]": "(?s:.)",
}
_INSIDE_A_CLASS = _RANGES | {f"-{escape}": rf"\-{ranges}" for escape, ranges in _RANGES.items()}


def compile_pattern(pattern: str) -> Any:
    import regex

    return regex.compile(
        re.sub(r"\\.|\[(?:\\.|[^\]\\])*(?:\]|\\?\Z)|[$.]", _respell, pattern, flags=re.S)
    )


def _respell(found: re.Match[str]) -> str:
    """Of an escape, a character class or a special character."""
    if found[0] in _OUTSIDE_A_CLASS:
        return _OUTSIDE_A_CLASS[found[0]]
    return re.sub(r"-?\\.", lambda part: _INSIDE_A_CLASS.get(part[0], part[0]), found[0])
