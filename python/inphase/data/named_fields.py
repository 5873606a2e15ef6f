"""Rows whose metadata, tools or images are in the fields that options name."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from inphase._engine import InputError
from inphase.config.text_options import TextOptions
from inphase.data.fields import metadata, nested, verl_metadata
from inphase.files import Record

_FLAGS = {"metadata": "--metadata-key", "tools": "--tool-key", "images": "--image-key"}


def with_usual_names(
    records: Iterable[Record], options: TextOptions, must_occur: bool = False
) -> Iterable[Record]:
    """A row may lack such a field. With `must_occur`, one that no row has is refused."""
    named = {
        "metadata": options.metadata_key,
        "tools": options.tool_key,
        "images": options.image_key,
    }
    keys = {usual: key for usual, key in named.items() if key != usual}
    roots = {key.partition(".")[0] for key in (options.prompt_key, options.label_key)}
    for usual in roots & keys.keys():
        raise InputError(f'{_FLAGS[usual]} replaces the field "{usual}", which another key reads')
    return _renamed(records, keys, roots, must_occur) if keys else records


def with_metadata(records: Iterable[Record], more: dict[str, Any] | None) -> Iterable[Record]:
    """These entries take the place of a row's own."""

    def merged(record: Record) -> Record:
        read = metadata if "metadata" in record.fields else verl_metadata
        return replace(record, fields=record.fields | {"metadata": read(record) | (more or {})})

    return map(merged, records) if more else records


def _renamed(
    records: Iterable[Record], keys: dict[str, str], kept: set[str], must_occur: bool
) -> Iterator[Record]:
    unseen = dict(keys)
    dropped = {*keys, *keys.values()} - kept

    def rename(fields: dict[str, Any]) -> dict[str, Any]:
        found = {usual: fields.get(key, nested(fields, key)) for usual, key in keys.items()}
        rest = {name: value for name, value in fields.items() if name not in dropped}
        return rest | {usual: value for usual, value in found.items() if value is not None}

    for record in records:
        fields = rename(record.fields)
        unseen = {usual: key for usual, key in unseen.items() if usual not in fields}
        yield replace(record, fields=fields, unparsed=record.unparsed and rename(record.unparsed))
    for usual, key in unseen.items() if must_occur else ():
        raise InputError(f'{_FLAGS[usual]} names "{key}", which no row has')
