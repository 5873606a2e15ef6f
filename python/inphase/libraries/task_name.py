"""`LIBRARY:NAME?KEY=VALUE&KEY=VALUE`, and what all libraries' tasks share."""

import importlib
import json
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self
from urllib.parse import unquote

from inphase._engine import InputError
from inphase.runtime.messages import brief, first_line

MOST_ROWS = 10_000_000
_USUAL_ROWS, _USUAL_HELD_OUT_ROWS = 10_000, 200
# A task's row is drawn from its seed plus its index, so held-out rows must start far beyond.
_HELD_OUT_SEED = 10**9


@dataclass(frozen=True)
class TaskName:
    text: str
    library: str
    name: str
    settings: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        """A value is JSON, or else a string. It may have a URL's %-escapes."""
        library, _, rest = text.partition(":")
        name, _, query = rest.partition("?")
        if not name:
            raise InputError(f"{text} names no task; write {library}:NAME")
        settings = {}
        for pair in filter(None, query.split("&")):
            key, has_value, value = pair.partition("=")
            if not key or not has_value or key in settings:
                raise InputError(f"{text}: each setting must be KEY=VALUE, once; got {brief(pair)}")
            try:
                settings[key] = json.loads(unquote(value))
            except (ValueError, RecursionError):
                settings[key] = unquote(value)
        return cls(text, library, name, settings)

    def size(self, held_out: bool) -> int:
        usual = _USUAL_HELD_OUT_ROWS if held_out else _USUAL_ROWS
        return self.integer("size", usual, 1, MOST_ROWS)

    def seed(self, held_out: bool) -> int:
        return self.integer("seed", _HELD_OUT_SEED if held_out else 0, 0, 2**31)

    def integer(self, key: str, default: int, low: int, high: int) -> int:
        value = self.settings.get(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self.error(
                f"{key} must be a whole number from {low} to {high:,}, got {brief(value)}"
            )
        return value

    def without(self, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in self.settings.items() if key not in keys}

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.library}:{self.name}: {problem}")


def imported(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"the task needs {extra} ({first_line(error)}): pip install 'inphase[{extra}]'"
        ) from None


def own_entry(metadata: dict[str, Any], library: str) -> dict[str, Any]:
    """What a library has noted in one of its rows."""
    entry = metadata.get(library)
    if not isinstance(entry, dict):
        raise InputError(
            f"the row is not one of {library}'s, which come from --data {library}:NAME"
        )
    return entry
