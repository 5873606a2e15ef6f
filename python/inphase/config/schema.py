"""What an option is, and how a value from a flag, a recipe or a keyword is checked against it."""

import dataclasses
import json
import math
import numbers
import os
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from inphase._engine import InputError
from inphase.runtime.limits import MAX_NESTING, is_too_deep
from inphase.runtime.messages import brief, suggestion

T = TypeVar("T")
Kind = Literal[
    "text",
    "path",
    "function",
    "functions",
    "integer",
    "number",
    "switch",
    "integers",
    "names",
    "texts",
    "mapping",
]

REQUIRED: Any = object()
_KINDS: dict[object, Kind] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "switch",
    bool | None: "switch",
    tuple[int, ...]: "integers",
    tuple[str, ...]: "names",
    dict[str, Any] | None: "mapping",
    str | None: "text",
    int | None: "integer",
    float | None: "number",
}
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_SWITCH_WORDS |= {"false": False, "no": False, "off": False, "0": False}
_LARGEST_INTEGER = 2**31 - 1
_LARGEST_NUMBER = 1e30  # the engine computes in float32


@dataclass(frozen=True)
class Derived:
    """A default that depends on the machine or on other options."""

    description: str
    compute: Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True)
class Option:
    help: str
    default: Any
    metavar: str = ""
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    kind: Kind | None = None  # by default, from the field's type
    shown_default: str = ""  # what None comes to, where that is settled later
    name: str = ""
    group: str = ""

    @property
    def flag(self) -> str:
        return flag(self.name)

    @property
    def placeholder(self) -> str:
        usual = {"integer": "N", "number": "X", "integers": "N,N", "mapping": "JSON"}
        return "|".join(self.choices) or self.metavar or usual.get(self.kind or "", "TEXT")

    @property
    def bounds(self) -> str:
        limits = {
            "at least": self.at_least,
            "above": self.above,
            "at most": self.at_most,
            "below": self.below,
        }
        return " and ".join(f"{word} {x}" for word, x in limits.items() if x is not None)

    @property
    def default_text(self) -> str:
        if self.default is REQUIRED:
            return "required"
        if self.shown_default:
            return self.shown_default
        if isinstance(self.default, Derived):
            return self.default.description
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return "none" if self.default in (None, ()) else str(self.default)

    def parse(self, value: object, label: str) -> Any:
        """The value in the option's type. Text is read as on the command line."""
        try:
            return _PARSERS[self.kind or "text"](self, value)
        except _Needs as needs:
            raise InputError(f"{label} must be {needs}, got {brief(value)}") from None


def option(help: str, default: Any = REQUIRED, **details: Any) -> Any:
    """Declare a dataclass field as an option; `details` are fields of Option."""
    return dataclasses.field(metadata={"option": Option(help, default, **details)})


def option_of(cls: type, name: str, help: str) -> Any:
    """Declare a field with the default and the bounds that `cls` gives it."""
    return dataclasses.field(
        metadata={"option": dataclasses.replace(options_of(cls)[name], help=help)}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def options_of(cls: type) -> dict[str, Option]:
    """A class's options, in the order of its bases. Each base's docstring titles a group."""
    types = typing.get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    found: dict[str, Option] = {}
    for base in cls.__mro__:
        for name in getattr(base, "__annotations__", {}):
            declared: Option = fields[name].metadata["option"]
            kind = declared.kind or _KINDS[types[name]]
            group = (base.__doc__ or "").rstrip(".")
            found.setdefault(name, dataclasses.replace(declared, name=name, kind=kind, group=group))
    return found


def parse_values(
    cls: type, values: Mapping[str, object], spell: Callable[[str], str] = str
) -> dict[str, Any]:
    """Check flags or keywords. None stands for a value that was not given."""
    known = options_of(cls)
    for name in values:
        if name not in known:
            raise InputError(f"unknown option {name}{suggestion(name, known)}")
    return {
        name: known[name].parse(value, spell(name))
        for name, value in values.items()
        if value is not None
    }


def with_defaults(cls: type[T], parsed: Mapping[str, Any]) -> T:
    values = {name: parsed.get(name, known.default) for name, known in options_of(cls).items()}
    missing = [flag(name) for name, value in values.items() if value is REQUIRED]
    if missing:
        raise InputError(f"{' and '.join(missing)} must be given")
    # Dataclass fields run from the last base to the first: a default may use those before it.
    for field in dataclasses.fields(typing.cast(Any, cls)):
        if isinstance(default := values[field.name], Derived):
            values[field.name] = default.compute(values)
    return cls(**values)


class _Needs(Exception):
    """Says what the value should have been."""


def _text(option: Option, value: object) -> str:
    if option.choices:
        choice = str(value).strip().lower().removeprefix("torch.")
        if choice not in option.choices:
            raise _Needs(f"one of {', '.join(option.choices)}")
        return choice
    if not isinstance(value, str):
        raise _Needs("text")
    return value


def _path(option: Option, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise _Needs("a path")
    return os.path.expanduser(value)


def _function(option: Option, value: object) -> object:
    if callable(value):
        return value
    if not isinstance(value, str):
        raise _Needs("a name, FILE.py:FUNCTION or a function")
    return os.path.expanduser(value)


def _functions(option: Option, value: object) -> object:
    """One function, or several by name, each as an object of its settings."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _mapping(option, value)
    if not isinstance(value, Mapping):
        return _function(option, value)
    if not value or is_too_deep(value):
        raise _Needs("one function, or an object of them by name")
    return {
        str(name): dict(each) if isinstance(each, Mapping) else {option.name: each}
        for name, each in value.items()
    }


def _number(option: Option, value: object, noun: str = "a number") -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise _Needs(noun)
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise _Needs(noun) from None
    if not math.isfinite(number):
        raise _Needs("finite")
    if (
        (option.at_least is not None and number < option.at_least)
        or (option.above is not None and number <= option.above)
        or (option.at_most is not None and number > option.at_most)
        or (option.below is not None and number >= option.below)
    ):
        raise _Needs(option.bounds)
    if number > _LARGEST_NUMBER:
        raise _Needs(f"at most {_LARGEST_NUMBER:g}")
    return number


def _integer(option: Option, value: object) -> int:
    number = _number(option, value, "a whole number")
    # In much of the world 1.000 is a thousand.
    if not number.is_integer() or re.fullmatch(r"\s*\d+\.000\s*", str(value)):
        raise _Needs("a whole number")
    if option.at_most is None and number > _LARGEST_INTEGER:
        raise _Needs(f"at most {_LARGEST_INTEGER}")
    return int(number)


def _switch(option: Option, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCH_WORDS:
        raise _Needs("true or false")
    return _SWITCH_WORDS[word]


def _integers(option: Option, value: object) -> tuple[int, ...]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_integer(option, item) for item in items)


def _names(option: Option, value: object) -> tuple[str, ...]:
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not items:
        raise _Needs("one or more names")
    return tuple(_text(option, item) for item in items)


def _texts(option: Option, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        try:
            value = json.loads(value) if re.match(r'\[\s*"', value) else [value]
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list | tuple) or not all(isinstance(x, str) and x for x in value):
        raise _Needs("some text, or a JSON list of texts")
    return tuple(value)


def _mapping(option: Option, value: object) -> dict[str, Any]:
    try:
        mapping = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, ValueError, RecursionError):
        mapping = None
    if is_too_deep(mapping):
        raise _Needs(f"nested at most {MAX_NESTING} levels deep")
    if not isinstance(mapping, dict):
        raise _Needs("a JSON object")
    return mapping


_PARSERS: dict[Kind, Callable[[Option, object], object]] = {
    "text": _text,
    "path": _path,
    "function": _function,
    "functions": _functions,
    "integer": _integer,
    "number": _number,
    "switch": _switch,
    "integers": _integers,
    "names": _names,
    "texts": _texts,
    "mapping": _mapping,
}
