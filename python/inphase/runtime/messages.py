"""Wording that messages share, and the channel for remarks that are not errors."""

import difflib
import os
import re
import reprlib
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from inphase.runtime.redaction import redacted

_LONGEST_QUOTE = 2000  # characters
# Control characters, line separators, and the marks that reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def is_first_rank() -> bool:
    """Under torchrun, only one rank writes files and talks to the user."""
    return os.environ.get("WORLD_SIZE", "1") == "1" or os.environ.get("RANK", "0") == "0"


def say(text: str, *, on_any_rank: bool = False) -> None:
    """Tell the user something, in one line. Standard output is kept for results."""
    if on_any_rank or is_first_rank():
        # One write, so that lines of several ranks do not interleave.
        print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Print a result, with escapes for control characters and those that the locale lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(printable(text, but="\n\t").encode(encoding, "backslashreplace").decode(encoding))


def printable(text: str, but: str = "") -> str:
    """With control characters escaped, apart from those in `but`."""
    return _UNPRINTABLE.sub(lambda c: c[0] if c[0] in but else ascii(c[0])[1:-1], text)


class Tally:
    """Counts the rows that each remark applies to, so that it is made once."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self._first_at: dict[str, str] = {}

    def add(self, remark: str, place: str) -> None:
        self.rows[remark] += 1
        self._first_at.setdefault(remark, place)

    def update(self, later: "Tally") -> None:
        self.rows.update(later.rows)
        self._first_at = later._first_at | self._first_at

    def say(self, name: str) -> None:
        for remark, rows in self.rows.items():
            say(f"{name}: {remark} in {count(rows, 'row')}, first at {self._first_at[remark]}")


def brief(value: object) -> str:
    """A user's value, short enough to quote in one line."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    return shortener.repr(value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message that points at the nearest known word, if any is near."""
    by_lower_case = {name.lower(): name for name in known}
    stem = word.lower().lstrip("-")
    near, very_near = (
        difflib.get_close_matches(word.lower(), by_lower_case, 1, cutoff) for cutoff in (0.7, 0.9)
    )
    # `learning_rate` is far from `lr` in spelling, but it is what people type.
    initials = "".join(part[:1] for part in stem.replace("-", "_").split("_"))
    nearest = very_near or [name for name in by_lower_case if name.lstrip("-") == initials] or near
    return f"; did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's exception as part of a one-line message."""
    name, lines = type(error).__name__, []
    with suppress(Exception):  # its own `__str__` may fail
        lines = str(error).strip().splitlines()
    return f"{name}: {printable(redacted(lines[0][:_LONGEST_QUOTE]))}" if lines else name


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
