"""Statistics of a data set's rows: which were kept, in what form, and what was left out."""

import hashlib
import json
import uuid
from collections import Counter
from typing import Any

from inphase._engine import InputError
from inphase.data.content import Content
from inphase.data.image_checks import ImageChecks
from inphase.data.row_formats import TEXT, TOKEN_IDS, Form
from inphase.hf.tokenizer import UNCOUNTED
from inphase.runtime.messages import Tally, count, printable, say

_DIVIDER = uuid.uuid4().hex
_BATCH_ROWS = 256


class ChunkStats:
    """Of consecutive rows. Once closed, they can be sent to another process."""

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._pending: list[Any] = []
        self.forms: Counter[tuple[Form, bool, bool]] = Counter()
        self.left_out: dict[int, tuple[str, int]] = {}  # the place and length, by the row's index
        self.part_counts: dict[int, int] = {}  # by index, of the rows that are learnt in parts
        self.uses_template = False
        self.left_out_images = False
        self.images = 0
        self.remarks = Tally()
        self.short_rooms: Counter[int] = Counter()  # rows by the tokens that are left for a reply
        self.serialized: list[bytes] = []  # each kept row's `json.dumps(fields, sort_keys=True)`

    def admit(self, index: int, content: Content, length: int) -> bool:
        """Whether the row is kept."""
        if length > self._longest:
            self.left_out[index] = content.record.place, length
            self.left_out_images |= bool(content.images)
            return False
        self.forms[content.form, content.imitates, content.label_is_a_turn] += 1
        self._pending += (content.stored.unparsed or content.stored.fields, _DIVIDER)
        if len(self._pending) == 2 * _BATCH_ROWS:
            self._serialize()
        return True

    def close(self, checks: ImageChecks) -> None:
        if self._pending:
            self._serialize()
        self.serialized.append(checks.finish())
        self.images = checks.count

    def _serialize(self) -> None:
        # Dumping a list is twice as fast as dumping each row. Dividers mark the commas to remove.
        text = json.dumps(self._pending, sort_keys=True, check_circular=False, default=repr)
        self.serialized.append(f"{text[1:-1]}, ".replace(f', "{_DIVIDER}", ', "").encode())
        self._pending.clear()


class DatasetStats:
    def __init__(self, name: str, too_long: str) -> None:
        self._name = name
        self._too_long = too_long
        self._digest = hashlib.sha256()
        self._forms: Counter[tuple[Form, bool, bool]] = Counter()
        self._left_out: list[tuple[str, int]] = []
        self._hint = ""
        self.remarks = Tally()
        self.short_rooms: Counter[int] = Counter()
        self.images = 0

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the kept rows' JSON. Checkpoints hold it, so it must never change."""
        return self._digest.hexdigest()

    def add(self, stats: ChunkStats) -> None:
        for text in stats.serialized:
            self._digest.update(text)
        self._forms.update(stats.forms)
        self._left_out += stats.left_out.values()
        self.remarks.update(stats.remarks)
        self.short_rooms.update(stats.short_rooms)
        self.images += stats.images
        if stats.left_out_images:
            self._hint = "; --max-image-pixels gives images fewer tokens"

    def close(self) -> None:
        """Refuse a set that has nothing left, and report what was left out of any other."""
        name, kept, left_out = self._name, self._forms.total(), self._left_out
        if left_out and not kept:
            shortest = min(length for _, length in left_out)
            raise InputError(
                f"{name}: every row has {self._too_long}; the shortest has {_tokens(shortest)}"
                f"{self._hint}"
            )
        if not kept:
            raise InputError(f"{name} has no rows")
        # A misspelt optional field, such as `loss_masks`, would otherwise pass unnoticed.
        present: set[str] = set()
        used: set[str] = set()
        for form, imitates, label_is_a_turn in self._forms:
            present.update(form.spellings.values())
            used |= form.used(imitates, has_label=not label_is_a_turn)
        if unused := present - used:
            say(f"{name}: fields that are not used: {printable(', '.join(sorted(unused)[:12]))}")
        if left_out:
            place, length = left_out[0]
            say(
                f"{name}: left out {len(left_out):,} of {count(kept + len(left_out), 'row')} "
                f"with {self._too_long}, first {place} ({_tokens(length)}){self._hint}"
            )

    def recognised(self) -> str:
        descriptions: Counter[str] = Counter()
        for key, rows in self._forms.items():
            descriptions[_describe(*key)] += rows
        parts = [f"{count(rows, 'row')} of {form}" for form, rows in descriptions.most_common()]
        parts += [count(self.images, "image")] if self.images else []
        return f"{self._name}: {'; '.join(parts)}"


def _tokens(length: int) -> str:
    return "too many tokens to count" if length >= UNCOUNTED else f"{length} tokens"


def _describe(form: Form, imitates: bool, label_is_a_turn: bool) -> str:
    def quoted(field: str) -> str:
        return f'"{printable(form.spellings.get(field, field))}"'

    prompt = quoted(form.prompt_field)
    prompt += "".join(f" and {quoted(name)}" for name in form.context_fields)
    if form.reply_fields:
        replies = " and ".join(map(quoted, form.reply_fields))
        has_prompt = form.name not in (TEXT, TOKEN_IDS)
        return f"preferences ({f'prompt from {prompt}, ' * has_prompt}replies from {replies})"
    if form.name == TEXT:
        return f"{form.name} (from {quoted(form.prompt_field)}, with no chat template)"
    if imitates and form.name == TOKEN_IDS:
        return form.name
    if imitates and label_is_a_turn:
        return f"{form.name} (learning the assistant's turns in {prompt})"
    if label_is_a_turn:
        return f"{form.name} (prompt from {prompt}, label from its last turn)"
    label = f"label from {quoted(form.label_field)}" if form.label_field else "no label"
    return f"{form.name} (prompt from {prompt}, {label})"
