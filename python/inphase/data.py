"""Data sets: every row checked before any long work, and none dropped silently."""

import itertools
import marshal
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from inphase import fields
from inphase._engine import InputError, Row
from inphase.content import Content, label_field
from inphase.encoder import Encoder
from inphase.files import Record
from inphase.forms import VERL
from inphase.graders import LabelRule
from inphase.ledger import Ledger
from inphase.lengths import length_bounds
from inphase.messages import Tally, count, say
from inphase.template import Message

MOST_ENCODED_AT_ONCE = 10_000  # rows of a training set; a larger one is encoded step by step
_NOTHING_TO_LEARN = "no token to learn"
# 12.0, 1.2E+03, 12,5, 1.234,5, 1 234, 12- and (12). Each may also mean just what it says.
_FORMATTED_NUMBER = re.compile(
    r"-?\d+(\.0+|(\.\d+)?[eE][+-]\d+|(\.\d{3})*,(\d\d?|\d{4,})|([\xa0\u202f]\d{3})+(,\d+)?)"
    r"|[\d.]+-|\([\d.]+\)"
)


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
    examples: Sequence[Example]
    fingerprint: str  # of the kept rows' values, whatever the file's encoding and spacing
    recognised: str = ""  # a line for the user on the rows' forms

    @property
    def rows(self) -> list[Row]:
        return [example.row for example in self.examples]


def prompt_set(
    name: str,
    records: Iterable[Record],
    encoder: Encoder,
    max_new_tokens: int,
    label_rule: LabelRule | None = None,
    on_demand: bool = False,
) -> Dataset:
    """Rows to be answered. `label_rule` is given by rewards that need every row's label.

    With `on_demand`, the rows of a large set are encoded only when they are asked for.
    """
    return _Prompts(name, encoder, max_new_tokens, label_rule).collect(records, on_demand)


def target_set(
    name: str, records: Iterable[Record], encoder: Encoder, on_demand: bool = False
) -> Dataset:
    """Rows to be imitated."""
    return _Targets(name, encoder).collect(records, on_demand)


class _Task(ABC):
    """What is done with a set's rows, which decides how each is read and encoded."""

    def __init__(self, name: str, encoder: Encoder, longest: int, too_long: str) -> None:
        self._name = name
        self._encoder = encoder
        self._longest = longest
        self._too_long = too_long
        self._remarks = Tally()
        self._is_deferred = False

    def collect(self, records: Iterable[Record], on_demand: bool) -> Dataset:
        rest = iter(records)
        first = list(itertools.islice(rest, MOST_ENCODED_AT_ONCE + 1 if on_demand else 0))
        self._is_deferred = len(first) > MOST_ENCODED_AT_ONCE
        contents = map(self._read, itertools.chain(first, rest))
        ledger = Ledger(self._name, self._longest, self._too_long)
        examples = (self._defer if self._is_deferred else self._encode_all)(contents, ledger)
        ledger.close()
        self._report(len(examples))
        return Dataset(self._name, examples, ledger.fingerprint, ledger.recognised())

    def _encode_all(self, contents: Iterable[Content], ledger: Ledger) -> Sequence[Example]:
        examples = []
        for content in contents:
            self._check_label(content)
            example = self._example(content)
            if ledger.admit(content, example.length):
                self._note(content, example.length)
                examples.append(example)
        return examples

    def _defer(self, contents: Iterable[Content], ledger: Ledger) -> Sequence[Example]:
        def measure(content: Content) -> int:
            self._check_label(content)
            return self._example(content).length

        deferred = _Deferred(self._late_example)
        for content, bound in length_bounds(contents, self._encoder, self._longest, measure):
            if ledger.admit(content, bound):
                self._note(content, bound)
                deferred.append(content.stored)
        return deferred

    def _late_example(self, record: Record) -> Example:
        content = self._read(record)
        example = self._example(content)
        if example.length > self._longest:
            raise InputError(
                f"{record.place}: the row has {self._too_long}, as its {example.length} tokens "
                "are more than its size in bytes let expect; raise --max-length"
            )
        try:
            self._check_label(content)
        except InputError as error:
            # Mending the row would change the data, and the run could not resume.
            say(f"{error}; its replies all score 0, so it teaches nothing")
        return example

    def _note(self, content: Content, length: int) -> None:
        """Of a row that is kept. In a deferred set, `length` is an upper bound."""
        place = content.record.place
        for part in self._encoder.ignored_parts(content):
            self._remarks.add(f'the chat template, if any, leaves out the "{part}"', place)
        if isinstance(content.label, str) and _FORMATTED_NUMBER.fullmatch(content.label):
            remark = "a label looks like a number that a spreadsheet formatted, and is kept as text"
            self._remarks.add(remark, place)

    def _report(self, kept: int) -> None:
        self._remarks.say(self._name)

    @abstractmethod
    def _read(self, record: Record) -> Content:
        """Makes all the checks that are quick."""

    @abstractmethod
    def _check_label(self, content: Content) -> None:
        """Makes the reward's own check, which may be slow."""

    @abstractmethod
    def _example(self, content: Content) -> Example: ...


class _Prompts(_Task):
    def __init__(
        self,
        name: str,
        encoder: Encoder,
        max_new_tokens: int,
        label_rule: LabelRule | None,
    ) -> None:
        self._max_length = _max_length(encoder)
        too_long = f"no room for a reply within --max-length {self._max_length}"
        longest = self._max_length - 1
        if (limit := encoder.options.max_prompt_tokens) and limit < longest:
            longest, too_long = limit, f"more tokens than --max-prompt-tokens {limit}"
        super().__init__(name, encoder, longest, too_long)
        self._reader = encoder.prompt_reader
        self._max_new_tokens = max_new_tokens
        self._label_rule = label_rule
        self._short_rooms: list[int] = []

    def _read(self, record: Record) -> Content:
        content = self._reader.read(record)
        if self._label_check(content) is not None:
            self._reader.label_text(content)
        return content

    def _label_check(self, content: Content) -> Callable[[str], None] | None:
        metadata = _metadata(content)
        try:
            return self._label_rule(content.label, metadata) if self._label_rule else None
        except InputError as error:
            raise InputError(f"{content.record.place}: {error}") from None

    def _check_label(self, content: Content) -> None:
        if (check := self._label_check(content)) is not None:
            text = self._reader.label_text(content)
            try:
                check(text)
            except InputError as error:
                raise content.record.error(label_field(content), str(error)) from None

    def _example(self, content: Content) -> Example:
        record = content.record
        prompt = self._encoder.encode_prompt(content)
        length = len(prompt.tokens)
        room = max(self._max_length - length, 0)
        row = Row(prompt.tokens, max_new_tokens=min(self._reply_limit(content), room))
        return Example(record.place, row, length, prompt.given, prompt.label, _metadata(content))

    def _note(self, content: Content, length: int) -> None:
        super()._note(content, length)
        if self._max_length - length < self._reply_limit(content):
            self._short_rooms.append(self._max_length - length)

    def _report(self, kept: int) -> None:
        super()._report(kept)
        if not self._short_rooms:
            return
        rows, least = count(len(self._short_rooms), "row"), count(min(self._short_rooms), "token")
        effect = f"shortens the reply limit of {rows}, to as little as {least}"
        if self._is_deferred:
            effect = f"may shorten the reply limit of up to {rows}"
        say(f"{self._name}: --max-length {self._max_length} {effect}")

    def _reply_limit(self, content: Content) -> int:
        return fields.max_new_tokens(content.record) or self._max_new_tokens


class _Targets(_Task):
    def __init__(self, name: str, encoder: Encoder) -> None:
        max_length = _max_length(encoder)
        super().__init__(name, encoder, max_length, f"more tokens than --max-length {max_length}")

    def _read(self, record: Record) -> Content:
        return self._encoder.target_reader.read(record)

    def _check_label(self, content: Content) -> None:
        """There is no reward."""

    def _example(self, content: Content) -> Example:
        tokens, mask = self._encoder.encode_targets(content)
        # Nothing comes before the first token to predict it from.
        return Example(content.record.place, Row(tokens, [0, *mask[1:]]), len(tokens))

    def _note(self, content: Content, length: int) -> None:
        super()._note(content, length)
        if self._encoder.learns_nothing(content):
            self._remarks.add(_NOTHING_TO_LEARN, content.record.place)

    def _report(self, kept: int) -> None:
        is_useless = self._remarks.rows[_NOTHING_TO_LEARN] == kept
        if is_useless:
            del self._remarks.rows[_NOTHING_TO_LEARN]
        super()._report(kept)
        if is_useless:
            raise InputError(f'{self._name}: no row has a token to learn; check "loss_mask"')


class _Deferred(Sequence[Example]):
    """Holds rows packed to about their size in the file, and encodes each when it is asked for."""

    def __init__(self, encode: Callable[[Record], Example]) -> None:
        self._packed: list[bytes] = []

        @lru_cache(maxsize=4096)  # a step asks for its rows again, for their rewards
        def example(index: int) -> Example:
            return encode(Record(*marshal.loads(self._packed[index])))

        self._example = example

    def append(self, record: Record) -> None:
        self._packed.append(marshal.dumps((record.place, record.fields)))

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._example(each) for each in range(len(self))[index]]
        return self._example(index)


def _metadata(content: Content) -> dict[str, Any]:
    if "metadata" in content.record.fields:
        return fields.metadata(content.record)
    return fields.verl_metadata(content.record) if content.form.name == VERL else {}


def _max_length(encoder: Encoder) -> int:
    context = encoder.source.info.max_positions
    wanted = encoder.options.max_length or context
    if wanted > context:
        raise InputError(f"--max-length {wanted} is more than the model's {context} positions")
    return wanted
