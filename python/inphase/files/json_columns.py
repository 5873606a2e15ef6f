"""Where a column or its messages' contents mix types, `datasets` writes each value as JSON.

A single cell of that kind looks like text in quotes, so the whole column decides. Rows are buffered
while a column is in doubt, which for an ordinary column ends at its first row.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from inphase._engine import InputError
from inphase.files.record import Record
from inphase.runtime.limits import is_too_deep


class _Column:
    """Its cells, all of which have been JSON so far."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.has_text = self.has_other = False

    def places(self, record: Record) -> list[tuple[dict[str, Any], str]]:
        return [(record.fields, self.name)]

    def is_other(self, value: object) -> bool:
        return not isinstance(value, str)

    @property
    def is_in_doubt(self) -> bool:
        return self.has_text

    def admits(self, record: Record) -> bool:
        for holder, key in self.places(record):
            if isinstance(value := holder.get(key), str) and value.isdecimal():  # the usual label
                self.has_other |= self.is_other(0)
            elif value is not None:
                try:
                    value = json.loads(value) if isinstance(value, str) else value
                except (ValueError, RecursionError):
                    return False
                self.has_text |= isinstance(value, str)
                self.has_other |= self.is_other(value)
        return True

    def read(self, record: Record) -> None:
        for holder, key in self.places(record):
            if isinstance(text := holder.get(key), str) and not text.isdecimal():
                value = json.loads(text)
                if isinstance(value, str) or (_are_parts(value) and not is_too_deep(value)):
                    holder[key] = value


class _Contents(_Column):
    def admits(self, record: Record) -> bool:
        return not isinstance(record.fields.get(self.name), str) and super().admits(record)

    def places(self, record: Record) -> list[tuple[dict[str, Any], str]]:
        chat = record.fields.get(self.name)
        turns = chat if isinstance(chat, list) else ()
        return [(turn, "content") for turn in turns if isinstance(turn, dict)]

    def is_other(self, value: object) -> bool:
        return _are_parts(value)

    @property
    def is_in_doubt(self) -> bool:
        return self.has_text or self.has_other


def with_json_columns_read(records: Iterable[Record]) -> Iterator[Record]:
    columns: list[_Column] | None = None
    held: list[Record] = []
    try:
        for record in records:
            if columns is None:
                columns = [kind(name) for name in record.fields for kind in (_Contents, _Column)]
            columns = [column for column in columns if column.admits(record)]
            held.append(record)
            if not any(column.is_in_doubt for column in columns):
                yield from held
                held.clear()
    except InputError:
        yield from held  # they may hold an earlier fault
        raise
    mixed = [column for column in columns or () if column.is_in_doubt and column.has_other]
    for record in held:
        for column in mixed:
            column.read(record)
        yield record


def _are_parts(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(x, dict) and "type" in x for x in value)
