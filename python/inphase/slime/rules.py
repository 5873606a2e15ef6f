"""What can become of one of slime's flags."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Renamed:
    """It takes a value for one of our options."""

    option: str


@dataclass(frozen=True)
class Sets:
    """A switch that gives one of our options a value."""

    option: str
    value: Any = True


@dataclass(frozen=True)
class Combined:
    """Its meaning depends on other flags, as the steps of `translation.py` work out."""

    words: int | None = 1  # None takes all up to the next flag


@dataclass(frozen=True)
class Variable:
    """Weights & Biases reads it from the environment."""

    name: str


@dataclass(frozen=True)
class Describes:
    """It describes the model, and is checked against these entries of config.json."""

    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unneeded:
    """It changes nothing in the result."""


@dataclass(frozen=True)
class Unrecorded:
    """It changes nothing in the result, but asks for a log or a dump that we do not write."""


@dataclass(frozen=True)
class Lacking:
    """It would change the result, unless its value is one of the harmless."""

    advice: str = ""
    harmless: tuple[str, ...] = ()


Rule = Renamed | Sets | Combined | Variable | Describes | Unneeded | Unrecorded | Lacking


def each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)
