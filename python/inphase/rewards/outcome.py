"""What a reward has returned for one sample, as numbers."""

import itertools
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

from inphase.runtime.messages import brief

# An entry or a reward of such a name says whether the reply is right, whatever the total.
CORRECTNESS = ("correct", "acc", "accuracy")
_MOST_NUMBERS = 64
_MOST_LEVELS = 3


@dataclass(frozen=True)
class Outcome:
    """One sample's reward, or why it has none."""

    number: float = math.nan
    failure: str = ""
    cause: BaseException | None = None
    retries: int = 0
    numbers: dict[str, float] = field(default_factory=dict)  # all that were returned, by name
    is_right: bool = False
    culprit: str = ""  # of several rewards, the one that failed


def outcome_of(value: Any, key: str | None) -> Outcome:
    numbers = {}
    if isinstance(value, Mapping):
        if key not in value:
            return Outcome(
                failure=f"must return a finite number, but returned {brief(value)}, "
                "in which --reward-key names no entry,"
            )
        numbers = dict(itertools.islice(_numbers_in(value, _MOST_LEVELS), _MOST_NUMBERS))
        value = value[key]
    number = _as_number(value)
    if not math.isfinite(number):
        return Outcome(failure=f"must return a finite number, but returned {brief(value)}")
    correctness = next((numbers[name] for name in CORRECTNESS if name in numbers), number)
    return Outcome(number, numbers=numbers, is_right=correctness == 1)


def as_metric_name(text: object) -> str:
    """Different texts get different names."""
    whole = str(text)
    name = re.sub(r"[^\w.-]", "_", whole.replace("/", "--")[:64])
    if name and name.replace("--", "/") == whole:
        return name
    return f"{name}-{zlib.crc32(whole.encode(errors='replace')):08x}"


def _numbers_in(entries: Mapping[Any, Any], levels: int) -> Iterator[tuple[str, float]]:
    for key, value in entries.items():
        name = as_metric_name(key)
        if isinstance(value, Mapping) and levels > 1:
            yield from ((f"{name}/{inner}", x) for inner, x in _numbers_in(value, levels - 1))
        elif math.isfinite(number := _as_number(value)):
            yield name, number


def _as_number(value: Any) -> float:
    try:
        return float(value) if isinstance(value, SupportsFloat) else math.nan
    except Exception:  # an array, a huge int, or a class of the user's own
        return math.nan
