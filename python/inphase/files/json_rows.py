"""JSON files, with errors that say where. Rows may be on lines, indented or in an array."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inphase._engine import InputError
from inphase.files.field_names import names_a_prompt
from inphase.files.record import Record
from inphase.files.text import read_text
from inphase.runtime.limits import MAX_NESTING, MAX_ROW_LENGTH, ROW_TOO_LONG, TOO_DEEP, is_too_deep
from inphase.runtime.messages import brief, printable, say

# Joining files with `cat` leaves their byte-order marks between rows, and DOS ends one with ^Z.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_LINE_BEFORE_A_ROW = re.compile(r"[^\n]*+(?=\s*\n\{|\s*\Z)")
_LONGEST_TOKEN = len(r'"\ud83d\ude00"')


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: {_syntax_fault(error, error.colno)}") from None
    except (RecursionError, ValueError) as error:
        raise _refusal(f"{path}:1", error) from None
    return _as_object(f"{path}:1", text, value)


def _refusal(place: str, error: Exception) -> InputError:
    cause = f"the JSON is {TOO_DEEP}" if isinstance(error, RecursionError) else error
    return InputError(f"{place}: {cause}")


def _as_object(place: str, text: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected a JSON object, got {brief(value)}")
    if _is_too_deep(text, value):
        raise InputError(f"{place}: the JSON is {TOO_DEEP}")
    return value


def _syntax_fault(error: json.JSONDecodeError, column: int) -> str:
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
_DECODER = json.JSONDecoder(
    object_pairs_hook=without_repeats,
    parse_constant=lambda name: None if name == "NaN" else float(name),
)


def json_records(name: str, chunks: Iterator[str], prompt_key: str) -> Iterator[Record]:
    records = _Scanner(name, chunks).records()
    first = list(itertools.islice(records, 2))
    if len(first) == 1 and not names_a_prompt(first[0].fields, prompt_key):
        return _unwrapped(name, first[0])
    return itertools.chain(first, records)


def _unwrapped(name: str, whole: Record) -> Iterator[Record]:
    """The rows of a file of the form `{"version": 1, "data": [rows]}`."""
    lists = {
        key: value
        for key, value in whole.fields.items()
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value)
    }
    if len(lists) != 1:
        yield whole
        return
    ((key, rows),) = lists.items()
    say(f'{name}: the rows are those under "{key}"')
    for number, row in enumerate(rows, start=1):
        yield Record(f"{name} (row {number})", row)


def _is_too_deep(text: str, value: object) -> bool:
    """Each level of nesting takes a bracket, so most rows pass on a count of those."""
    if "[" not in text and text.rfind("{") == 0:
        return False
    return text.count("{") + text.count("[") > MAX_NESTING and is_too_deep(value)


class _Scanner:
    """Streams a file through a window of its text, which holds the current row whole."""

    def __init__(self, name: str, chunks: Iterator[str]) -> None:
        self._name = name
        self._chunks = chunks
        self._text = ""
        self._at = 0
        self._line = 1  # of `_at`
        self._columns_before = 0  # of the window's first line

    def records(self) -> Iterator[Record]:
        array_line = 0  # where an array that is still open began
        rows = previous_line = 0
        while sign := self._next_sign():
            if sign == "[" and not array_line:
                array_line = previous_line = self._line
                self._at += 1
            elif sign == "]" and array_line:
                array_line = 0
                self._at += 1
            else:
                rows += 1
                place = f"{self._name}:{self._line}"
                if self._line == previous_line:
                    place += f" (row {rows})"
                previous_line = self._line
                yield Record(place, self._object(place))
                for record in self._following_lines():
                    rows += 1
                    previous_line = self._line
                    yield record
        if array_line:
            raise InputError(
                f"{self._name}:{self._line}: the array that opens on line {array_line} "
                "is never closed; the file may be cut short"
            )

    def _following_lines(self) -> Iterator[Record]:
        """The fast path for JSON Lines. It stops at anything unusual, for `records` to handle."""
        text, at = self._text, self._at
        while text.startswith("\n{", at):
            line = text[at + 1 : text.find("\n", at + 1) + 1]
            try:
                value, length = _DECODER.raw_decode(line)
            except (ValueError, RecursionError):
                return
            if length > MAX_ROW_LENGTH or _is_too_deep(line, value):
                return
            self._at = at = at + 1 + length
            self._line += 1
            yield Record(f"{self._name}:{self._line}", value)

    def _next_sign(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            assert gap is not None
            self._line += gap[0].count("\n")
            self._at = gap.end()
            if self._at < len(self._text):
                return self._text[self._at]
            if not self._read_more():
                return ""

    def _object(self, place: str) -> dict[str, Any]:
        value, end = self._value(place)
        text = self._text[self._at : end]
        if len(text) > MAX_ROW_LENGTH:
            raise InputError(f"{place}: {ROW_TOO_LONG}")
        self._line += text.count("\n")
        self._at = end
        return _as_object(place, text, value)

    def _value(self, place: str) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                near_end = len(self._text) - error.pos < _LONGEST_TOKEN
                may_go_on = near_end or error.msg.startswith("Unterminated string")
                if may_go_on and len(self._text) - self._at > MAX_ROW_LENGTH:
                    raise InputError(f"{place}: {ROW_TOO_LONG}") from None
                if not (may_go_on and self._read_more()):
                    raise self._syntax_error(error) from None
            except (RecursionError, ValueError) as error:
                raise _refusal(place, error) from None

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long row is parsed only a few times over."""
        left = len(self._text) - self._at
        wanted = min(left, MAX_ROW_LENGTH - left)
        pieces = []
        for chunk in self._chunks:
            pieces.append(chunk)
            wanted -= len(chunk)
            if wanted < 0:
                break
        if pieces:
            self._columns_before = self._column(self._at) - 1
            self._text = "".join([self._text[self._at :], *pieces])
            self._at = 0
        return bool(pieces)

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        # The parser notices a line that was cut short only on a later one.
        own_line = _LINE_BEFORE_A_ROW.match(self._text, self._at)
        if own_line and own_line.end() < error.pos:
            return InputError(f"{self._name}:{self._line}: not valid JSON: the row is not closed")
        line = self._line + self._text.count("\n", self._at, error.pos)
        return InputError(f"{self._name}:{line}: {_syntax_fault(error, self._column(error.pos))}")

    def _column(self, position: int) -> int:
        line_feed = self._text.rfind("\n", 0, position)
        return position - line_feed + (self._columns_before if line_feed < 0 else 0)
