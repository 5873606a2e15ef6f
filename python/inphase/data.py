"""Data sets: every row checked and encoded before any long work, and none dropped silently."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from inphase import fields
from inphase._engine import InputError, Row
from inphase.encoder import Encoder
from inphase.files import Record
from inphase.messages import count, say
from inphase.template import Message


@dataclass(frozen=True, slots=True)
class Example:
    """A row as the engine takes it, with what a reward wants to know about it."""

    place: str
    row: Row
    length: int
    prompt: str | list[Message] = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    name: str
    examples: list[Example]
    fingerprint: str  # of the kept rows' values, whatever the file's encoding and spacing

    @property
    def rows(self) -> list[Row]:
        return [example.row for example in self.examples]


def prompt_set(
    name: str,
    records: Iterable[Record],
    encoder: Encoder,
    max_new_tokens: int,
    check_label: Callable[[str], None] | None = None,
) -> Dataset:
    """Rows to be answered. `check_label` is given by rewards that need every row's label."""
    max_length = _max_length(encoder)
    short_rooms: list[int] = []

    def example(record: Record) -> Example:
        prompt = encoder.prompt(record)
        if check_label is not None:
            text = encoder.label_text(record, prompt.label)
            try:
                check_label(text)
            except InputError as error:
                raise record.error(encoder.options.label_key, str(error)) from None
        room = max(max_length - len(prompt.tokens), 0)
        wanted = fields.max_new_tokens(record) or max_new_tokens
        if 0 < room < wanted:
            short_rooms.append(room)
        row = Row(prompt.tokens, max_new_tokens=min(wanted, room))
        length = len(prompt.tokens)
        return Example(
            record.place, row, length, prompt.given, prompt.label, fields.metadata(record)
        )

    too_long = f"no room for a reply within --max-length {max_length}"
    known = _known_fields(encoder) | {"max_new_tokens", "metadata"}
    data = _collect(name, _noting_unused(name, records, known), example, max_length - 1, too_long)
    if short_rooms:
        say(
            f"{name}: --max-length {max_length} shortens the reply limit of "
            f"{count(len(short_rooms), 'row')}, to as little as {count(min(short_rooms), 'token')}"
        )
    return data


def target_set(name: str, records: Iterable[Record], encoder: Encoder) -> Dataset:
    """Rows to be imitated."""
    max_length = _max_length(encoder)

    def example(record: Record) -> Example:
        tokens, mask = encoder.targets(record)
        # Nothing comes before the first token to predict it from.
        return Example(record.place, Row(tokens, [0, *mask[1:]]), len(tokens))

    too_long = f"more tokens than --max-length {max_length}"
    known = _known_fields(encoder) | {"loss_mask", "metadata"}
    data = _collect(name, _noting_unused(name, records, known), example, max_length, too_long)
    idle = [example for example in data.examples if not any(example.row.loss_mask)]
    if len(idle) == len(data.examples):
        raise InputError(f'{name}: no row has a token to learn; check "loss_mask"')
    if idle:
        say(f"{name}: no token to learn in {count(len(idle), 'row')}, first at {idle[0].place}")
    return data


def _collect(
    name: str,
    records: Iterable[Record],
    encode: Callable[[Record], Example],
    longest: int,
    too_long: str,
) -> Dataset:
    kept, left_out = [], []
    digest = hashlib.sha256()
    for record in records:
        example = encode(record)
        if example.length > longest:
            left_out.append((example.place, example.length))
        else:
            kept.append(example)
            digest.update(json.dumps(record.fields, sort_keys=True).encode())
    if left_out and not kept:
        shortest = min(length for _, length in left_out)
        raise InputError(f"{name}: every row has {too_long}; the shortest has {shortest} tokens")
    if not kept:
        raise InputError(f"{name} has no rows")
    if left_out:
        place, length = left_out[0]
        say(
            f"{name}: left out {len(left_out):,} of {count(len(kept) + len(left_out), 'row')} "
            f"with {too_long}, first {place} ({length} tokens)"
        )
    return Dataset(name, kept, digest.hexdigest())


def _known_fields(encoder: Encoder) -> set[str]:
    return {"input_ids", "messages", "tools", encoder.options.prompt_key, encoder.options.label_key}


def _noting_unused(name: str, records: Iterable[Record], known: set[str]) -> Iterator[Record]:
    """A misspelt optional field, such as `loss_masks`, would otherwise pass unnoticed."""
    unused: set[str] = set()
    for record in records:
        unused |= record.fields.keys() - known
        yield record
    if unused:
        say(f"{name}: fields that are not used: {', '.join(sorted(unused)[:12])}")


def _max_length(encoder: Encoder) -> int:
    context = encoder.source.info.max_positions
    wanted = encoder.options.max_length or context
    if wanted > context:
        raise InputError(f"--max-length {wanted} is more than the model's {context} positions")
    return wanted
