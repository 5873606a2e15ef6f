"""Rows that are already token ids, with the masks, labels and packing of other trainers."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from inphase.data import fields
from inphase.files import Record, unwrapped
from inphase.files.field_names import LABELS, MASKS, TOKEN_WEIGHTS
from inphase.runtime.messages import brief

_IGNORED = -100  # transformers' label for a token that is not trained
_BITS = (0, 1, "0", "1")
_PER_TOKEN = ("input_ids", *LABELS, "attention_mask", *MASKS, *TOKEN_WEIGHTS)


def read_tokens(record: Record, vocab_size: int, imitates: bool) -> tuple[list[int], list[float]]:
    """The ids without padding, and the factor of each one's loss."""
    ids = fields.token_ids(record, vocab_size)
    weights: list[float] = [1] * len(ids)
    for name in (*LABELS, *MASKS, *TOKEN_WEIGHTS):
        if record.fields.get(name) is None or not (imitates or name in (*LABELS, *MASKS[1:])):
            continue
        if name in LABELS:
            factors = _labelled(record, name, ids)
        else:
            factors = _factors(record, name, len(ids))
        weights = [weight * factor for weight, factor in zip(weights, factors, strict=True)]
        if not imitates and not factors[0] and any(factors):
            raise record.error(name, "marks a reply within the ids, so the row is one for SFT")
    if record.fields.get("attention_mask") is not None:
        seen = _factors(record, "attention_mask", len(ids))
        if not any(seen):
            raise record.error("attention_mask", "hides every token")
        ids, weights = list(itertools.compress(ids, seen)), list(itertools.compress(weights, seen))
    return ids, weights


def unpacked_sequences(records: Iterable[Record]) -> Iterator[Record]:
    """Sequences that were packed into one row must not see each other, so each becomes a row."""
    for record in records:
        starts = _starts(record) if record.fields.get("input_ids") is not None else []
        if len(starts) < 2:
            yield record
            continue
        length = len(unwrapped(record.fields["input_ids"]))
        present = [name for name in _PER_TOKEN if record.fields.get(name) is not None]
        columns = {name: _column(record, name, length) for name in present}
        if "attention_mask" in columns:
            columns["attention_mask"] = [
                int(bit not in (0, "0")) for bit in columns["attention_mask"]
            ]
        others = {
            k: v for k, v in record.fields.items() if k not in ("seq_lengths", "position_ids")
        }
        for number, (start, end) in enumerate(itertools.pairwise([*starts, length]), start=1):
            own = {name: values[start:end] for name, values in columns.items()}
            if any(own.get("attention_mask", [1])):
                yield Record(f"{record.place} (sequence {number})", others | own)


def _starts(record: Record) -> list[int]:
    """From TRL's lengths, positions that begin anew, or LLaMA-Factory's numbered attention mask."""
    given = record.fields
    if all(given.get(name) is None for name in ("seq_lengths", "position_ids", "attention_mask")):
        return []
    if not isinstance(ids := unwrapped(given["input_ids"]), list):
        return []
    if (lengths := unwrapped(given.get("seq_lengths"))) is not None:
        is_valid = isinstance(lengths, list) and all(type(n) is int and n > 0 for n in lengths)
        if not is_valid or sum(lengths) != len(ids):
            raise record.error("seq_lengths", f"must add up to {len(ids)}, got {brief(lengths)}")
        return [0, *itertools.accumulate(lengths[:-1])]
    seen: list[Any] = [1] * len(ids)
    if given.get("attention_mask") is not None:
        seen = _column(record, "attention_mask", len(ids))
    if given.get("position_ids") is None and seen.count(1) + seen.count(0) == len(seen):
        return []
    real = [index for index, bit in enumerate(seen) if bit not in (0, "0")]
    pairs = list(itertools.pairwise(real))
    starts = {after for before, after in pairs if seen[before] != seen[after]}
    if given.get("position_ids") is not None:
        positions = _column(record, "position_ids", len(ids))
        for before, after in pairs:
            if positions[after] == 0:
                starts.add(after)
            elif type(positions[before]) is not int or positions[after] != positions[before] + 1:
                raise record.error("position_ids", f"must count up or restart at 0, not at {after}")
    return [0, *sorted(starts)]


def _column(record: Record, name: str, length: int) -> list[Any]:
    values = unwrapped(record.fields[name])
    if not isinstance(values, list):
        needs = "0 and 1" if name in MASKS else "numbers, one for each token"
        raise record.error(name, f"must be a list of {needs}, got {fields.described(values)}")
    if len(values) != length:
        raise record.error(name, f'has {len(values)} entries, but "input_ids" has {length}')
    return values


def _factors(record: Record, name: str, length: int) -> list[float]:
    values = _column(record, name, length)
    if name in TOKEN_WEIGHTS:
        if not all(isinstance(value, int | float) and 0 <= value <= 1e6 for value in values):
            raise record.error(name, f"must be numbers from 0 to a million, got {brief(values)}")
        return values
    if sum(map(values.count, _BITS)) != length:
        raise record.error(name, f"must be a list of 0 and 1, got {brief(values)}")
    return list(map(int, values))


def _labelled(record: Record, name: str, ids: list[int]) -> list[float]:
    labels = _column(record, name, len(ids))
    rule = f"its token's own id or {_IGNORED}, and is not shifted"
    if shift := int(name == "shift_labels"):
        labels, rule = [_IGNORED, *labels[:-1]], f"the next token's id or {_IGNORED}"
    for index, (label, token) in enumerate(zip(labels, ids, strict=True)):
        if label not in (_IGNORED, token) and index:  # nothing predicts the first token
            problem = f"has {brief(label)} at index {index - shift}, where the id is {token}"
            raise record.error(name, f"{problem}; a label is {rule}")
    return [int(label != _IGNORED) for label in labels]
