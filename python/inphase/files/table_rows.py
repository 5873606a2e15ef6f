"""The rows of a CSV or TSV file. Every cell is text, and an empty one is null."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.files.field_names import CHATS, KNOWN, folded, names_a_prompt
from inphase.files.json_columns import with_json_columns_read
from inphase.files.json_rows import without_repeats
from inphase.files.nested_text import unwrapped
from inphase.files.record import Record
from inphase.runtime.limits import MAX_ROW_LENGTH, ROW_TOO_LONG
from inphase.runtime.messages import Tally, brief, count, say

_SEPARATORS = ",\t;|"
_HEADER_WITHIN_LINES = 50
_LONGEST_HEADER = 2**16
_RETURN_IN_A_CELL = re.compile(r"\r(?!\r*\n?\Z)")
_TOTAL = re.compile(r"((sub|grand )?totals?|sum) ?:?", re.IGNORECASE)
_CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
# One whose messages begin with another key, or are JSON texts.
_OTHER_CHAT = re.compile(r"""\[\s*'?\{.*?["']role["']:""", re.DOTALL)


@dataclass(frozen=True)
class _Header:
    index: int  # among the lines
    separator: str
    names: list[str]
    is_padded: bool  # written as `prompt, label`

    def rank(self, prompt_key: str) -> tuple[int, int, int]:
        """A title may well be "Questions" or "Prompt", but the header knows more names."""
        known = KNOWN.union([folded(prompt_key)]).intersection(map(folded, self.names))
        score = len(known) + 1 if names_a_prompt(self.names, prompt_key) else 0
        return score, -self.index, len(self.names)


def table_records(name: str, chunks: Iterator[str], prompt_key: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    lines = itertools.chain.from_iterable(_lines_by_chunk(name, chunks))
    stored_top = _top_lines(lines)
    top = [line.replace("\r", "") for line in stored_top]
    separators = "\t" + _SEPARATORS if ".tsv" in name.lower() else _SEPARATORS
    candidates = [
        _header(index, line, separator)
        for index, line in enumerate(top)
        for separator in separators
        if line.strip() and len(line) <= _LONGEST_HEADER
    ]
    if not candidates:
        if any(map(str.strip, top)):
            raise InputError(f"{name} is neither JSON nor a table with a header")
        return
    header = _chosen(candidates, top, prompt_key)
    if title := [line.strip() for line in top[: header.index] if line.strip(f"{separators} \n")]:
        say(
            f"{name}: passed over {count(len(title), 'line')} above the header on line "
            f"{header.index + 1}, first {brief(title[0])}"
        )
    body = itertools.chain(stored_top[header.index + 1 :], lines)
    yield from with_json_columns_read(_records(name, header, _cell_rows(name, header, body)))


def _chosen(candidates: list[_Header], top: list[str], prompt_key: str) -> _Header:
    """The best-ranked header, leaving out lines that are data under an earlier candidate."""
    best = candidates[0]
    for each in candidates:
        if each.rank(prompt_key) > best.rank(prompt_key):
            is_table = each.index > best.index and names_a_prompt(best.names, prompt_key)
            if not (is_table and _is_within(each, best, top)):
                best = each
    return best


def _is_within(line: _Header, table: _Header, top: list[str]) -> bool:
    """Whether the line is inside a quoted cell, or is a row that it would split in another way."""
    first = table.index + 1
    reader = csv.reader(top[first:], delimiter=table.separator, skipinitialspace=table.is_padded)
    start = first
    for cells in reader:
        if first + reader.line_num > line.index:
            is_a_row = len(cells) == len(table.names) > 1 and all(table.names[1:])
            return start < line.index or (is_a_row and line.separator != table.separator)
        start = first + reader.line_num
    return False


def _lines_by_chunk(name: str, chunks: Iterator[str]) -> Iterator[list[str]]:
    # Not splitlines(): it also splits at characters that cells may hold, such as U+2028.
    rest = ""
    number = 1
    for chunk in chunks:
        *whole, rest = (rest + chunk).split("\n")
        yield [line + "\n" for line in whole]
        number += len(whole)
        if len(rest) > MAX_ROW_LENGTH:
            raise InputError(f"{name}:{number}: {ROW_TOO_LONG}")
    if rest := rest.removesuffix("\x1a"):  # how DOS ends a file
        yield [rest]


def _top_lines(lines: Iterator[str]) -> list[str]:
    """The first lines, in which the header is looked for."""
    top = []
    for line in lines:
        top.append(line)
        if len(top) == _HEADER_WITHIN_LINES or len(line) > _LONGEST_HEADER:
            break
    return top


def _header(index: int, line: str, separator: str) -> _Header:
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    is_padded = line.count(f"{separator} ") == len(cells) - 1 > 0
    return _Header(index, separator, [cell.strip() for cell in cells], is_padded)


def _cell_rows(name: str, header: _Header, lines: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each row, which may run over several lines."""
    line = header.index + 2
    taken: list[str] = []

    def feed() -> Iterator[str]:
        length = 0
        for text in lines:
            length = len(text) + (length if taken else 0)
            if length > MAX_ROW_LENGTH:
                raise InputError(f"{name}:{line}: {ROW_TOO_LONG}")
            # Older versions of Python write a cell's carriage return without quotes, which the csv
            # module cannot read. No text holds a null, so that stands in for it.
            taken.append(_RETURN_IN_A_CELL.sub("\0", text) if "\r" in text else text)
            yield taken[-1]

    reader = csv.reader(
        feed(), delimiter=header.separator, skipinitialspace=header.is_padded, strict=True
    )
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Many programs write TSV without any quoting, so a quote there can be plain text.
            cells = taken[0].rstrip("\r\n").split("\t")
            if header.separator != "\t" or len(taken) > 1 or len(cells) != len(header.names):
                raise InputError(
                    f"{name}:{line}: a quoted cell does not end properly ({error}); "
                    "a quote inside one must be written twice"
                ) from None
        if "\0" in "".join(taken):
            cells = [cell.replace("\0", "\r") for cell in cells]
        yield f"{name}:{line}", cells
        line += len(taken)
        taken.clear()


def _records(name: str, header: _Header, rows: Iterator[tuple[str, list[str]]]) -> Iterator[Record]:
    names = [each or f"column {number}" for number, each in enumerate(header.names, start=1)]
    oddities = Tally()
    for place, cells in rows:
        if not any(map(str.strip, cells)):
            continue
        first = cells[0].lstrip("\ufeff").strip()
        if first == header.names[0] and [cell.strip() for cell in cells[1:]] == header.names[1:]:
            oddities.add("passed over a repeat of the header", place)
            continue
        if len(cells) > len(names) and any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{place}: the row has {len(cells)} cells, but the header on line "
                f"{header.index + 1} has {len(names)}; "
                f"a cell that holds {header.separator!r} must be in quotes"
            )
        if _TOTAL.fullmatch(first):
            oddities.add("kept what looks like a spreadsheet's total", place)
        if len(cells) < len(names):
            oddities.add("took the missing last cells as empty", place)
            cells += [""] * (len(names) - len(cells))
        try:
            fields = without_repeats(list(zip(names, map(_value, names, cells), strict=False)))
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        yield Record(place, fields)
    oddities.say(name)


def _value(name: str, cell: str) -> Any:
    """Only here can a chat be told from a prompt's text; other nested fields are known by name."""
    if _CHAT_START.match(cell):
        return unwrapped(cell)
    if _OTHER_CHAT.match(cell) and folded(name) not in CHATS:
        chat = unwrapped(cell)
        turns = [unwrapped(turn) for turn in chat] if isinstance(chat, list) else [None]
        if all(isinstance(turn, dict) and turn.keys() & {"role", "type"} for turn in turns):
            return turns
    return cell or None
