"""Data sets: every row checked before any long work, and none dropped silently."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from inphase._engine import InputError, Row
from inphase.config.options import SamplingOptions
from inphase.data import fields
from inphase.data.content import Content, label_field
from inphase.data.dataset_stats import ChunkStats, DatasetStats
from inphase.data.encoder import Encoder, FarTooLong
from inphase.data.fields import LabelRule
from inphase.data.forks import fork_count, map_on_forks
from inphase.data.image_checks import ImageChecks
from inphase.data.large_sets import EncodedOnDemand, LengthBounds, packed_chunks, unpacked
from inphase.data.row_formats import VERL
from inphase.data.token_rows import unpacked_sequences
from inphase.files import Record
from inphase.hf.grammars import grammars_of
from inphase.hf.images import Placed, with_pixels
from inphase.hf.reply_grammar import reply_grammar
from inphase.hf.sampling import answer_rule_of
from inphase.hf.template import Message
from inphase.hf.tokenizer import UNCOUNTED
from inphase.runtime.messages import count, say

MOST_ENCODED_AT_ONCE = 10_000  # rows of a training set; a larger one is encoded step by step
_MOST_PIXELS_AT_ONCE = 2**28  # of the rows that are scored or answered together
_PROMPT_ENDING = 32  # tokens that show whether the template has opened a thought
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
    row: Row  # without its images
    length: int
    prompt: str | list[Message] = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    images: Placed = ()


@dataclass(frozen=True)
class Dataset:
    name: str
    examples: Sequence[Example]
    fingerprint: str  # of the kept rows' values, whatever the file's encoding and spacing
    recognised: str = ""  # a line for the user on the rows' forms
    has_images: bool = False

    @property
    def rows(self) -> list[Row]:
        return whole_rows(self.examples)

    def in_parts(self) -> Iterator[tuple[int, list[Row]]]:
        """Runs of rows, each with its first row's index. Only images make more than one."""
        first = pixels = 0
        for index, example in enumerate(self.examples):
            if pixels >= _MOST_PIXELS_AT_ONCE:
                yield first, whole_rows(self.examples[first:index])
                first, pixels = index, 0
            pixels += sum(image.tokens * image.token_side**2 for _, image in example.images)
        yield first, whole_rows(self.examples[first:])


def whole_rows(examples: Sequence[Example]) -> list[Row]:
    """With their images' pixels."""
    rows = (example.row for example in examples)
    return [
        Row(row.tokens, row.loss_mask, row.max_new_tokens, row.weights, images, row.grammar)
        if images
        else row
        for row, images in zip(rows, with_pixels([each.images for each in examples]), strict=True)
    ]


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
    """Rows for SFT."""
    return Targets(name, encoder).collect(records, on_demand)


class _Task(ABC):
    """What is done with a set's rows, which decides how each is read and encoded."""

    def __init__(self, name: str, encoder: Encoder, longest: int, too_long: str) -> None:
        self._name = name
        self._encoder = encoder
        self._longest = longest
        self._too_long = too_long
        self._stats = DatasetStats(name, too_long)
        self._is_deferred = False

    def collect(self, records: Iterable[Record], on_demand: bool) -> Dataset:
        if self._encoder.processor is not None:
            records = (self._encoder.spool.emptied(x) if x.folder else x for x in records)
        rest = unpacked_sequences(records)
        first = list(itertools.islice(rest, MOST_ENCODED_AT_ONCE + 1 if on_demand else 0))
        self._is_deferred = len(first) > MOST_ENCODED_AT_ONCE
        encode = self._defer if self._is_deferred else self._encode_all
        examples = encode(itertools.chain(first, rest))
        self._stats.close()
        self._report(len(examples))
        stats = self._stats
        return Dataset(
            self._name, examples, stats.fingerprint, stats.recognised(), stats.images > 0
        )

    def _encode_all(self, records: Iterable[Record]) -> Sequence[Example]:
        examples = []
        stats = ChunkStats(self._longest)
        contents = (part for record in records for part in self._read(record))
        with ImageChecks() as checks:
            for index, content in enumerate(contents):
                example = self._example(content)
                if stats.admit(index, content, example.length):
                    self._note(content, example.length, stats)
                    checks.add(content.images)
                    examples.append(example)
            stats.close(checks)
        self._stats.add(stats)
        return examples

    def _defer(self, records: Iterable[Record]) -> Sequence[Example]:
        bounds = LengthBounds(self._encoder, self._longest, lambda row: self._example(row).length)
        rows: list[bytes] = []
        parts: dict[int, int] = {}

        def keep(chunk: list[bytes], stats: ChunkStats) -> None:
            self._encoder.uses_template |= stats.uses_template
            self._stats.add(stats)
            counts = stats.part_counts
            listed = ((row, n) for at, row in enumerate(chunk) for n in range(counts.get(at, 1)))
            for index, (row, part) in enumerate(listed):
                if index not in stats.left_out:
                    if part:
                        parts[len(rows)] = part
                    rows.append(row)

        def check_later(chunk: list[bytes]) -> ChunkStats:
            return self._check(chunk, bounds.branch())

        # Every later chunk starts from the first one's bounds, so no result depends on the forks.
        chunks = packed_chunks(records)
        first = next(chunks)
        keep(first, self._check(first, bounds))
        with closing(map_on_forks(check_later, chunks, fork_count())) as checked:
            for chunk, stats in checked:
                keep(chunk, stats)
        return EncodedOnDemand(rows, parts, self._late_example)

    def _check(self, chunk: list[bytes], bounds: LengthBounds) -> ChunkStats:
        stats = ChunkStats(self._longest)

        def contents() -> Iterator[Content]:
            for index, parts in enumerate(map(self._read, map(unpacked, chunk))):
                if len(parts) > 1:
                    stats.part_counts[index] = len(parts)
                yield from parts

        with ImageChecks() as checks:
            for index, (content, bound) in enumerate(self._with_bounds(contents(), bounds)):
                if stats.admit(index, content, bound):
                    self._note(content, bound, stats)
                    checks.add(content.images)
            stats.close(checks)
        stats.uses_template = self._encoder.uses_template
        return stats

    def _with_bounds(
        self, contents: Iterator[Content], bounds: LengthBounds
    ) -> Iterator[tuple[Content, int]]:
        return bounds.of(contents)

    def _late_example(self, record: Record, part: int) -> Example:
        content = self._read(record)[part]
        example = self._example(content)
        if example.length > self._longest:
            raise InputError(
                f"{record.place}: the row has {self._too_long}, as its {example.length} tokens "
                "are more than its size in bytes let expect; raise --max-length"
            )
        return example

    def _note(self, content: Content, length: int, stats: ChunkStats) -> None:
        """Adds the remarks on a row that is kept. In a deferred set, `length` is an upper bound."""
        place = content.record.place
        if isinstance(content.label, str) and _FORMATTED_NUMBER.fullmatch(content.label):
            remark = "a label looks like a number that a spreadsheet formatted, and is kept as text"
            stats.remarks.add(remark, place)

    def _report(self, kept: int) -> None:
        self._stats.remarks.say(self._name)

    @abstractmethod
    def _read(self, record: Record) -> list[Content]:
        """The one or more rows that a record becomes, after every check that needs no tokens."""

    def _example(self, content: Content) -> Example:
        try:
            return self._encode(content)
        except FarTooLong:
            return Example(content.record.place, Row([]), UNCOUNTED)

    @abstractmethod
    def _encode(self, content: Content) -> Example: ...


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
        self._grammar_after = _grammar_maker(encoder)

    def _read(self, record: Record) -> list[Content]:
        content = self._reader.read(record)
        metadata = _metadata(content)
        try:
            check = self._label_rule(content.label, metadata) if self._label_rule else None
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from None
        if check is not None:
            text = self._reader.label_text(content)
            try:
                check(text)
            except InputError as error:
                raise content.record.error(label_field(content), str(error)) from None
        return [content]

    def _encode(self, content: Content) -> Example:
        record = content.record
        prompt = self._encoder.encode_prompt(content, self._longest)
        tokens, images = self._encoder.with_images(content, prompt.tokens, self._longest)
        length = len(tokens)
        room = max(self._max_length - length, 0)
        row = Row(
            tokens,
            max_new_tokens=min(self._reply_limit(content), room),
            grammar=self._grammar_after(tokens),
        )
        metadata = _metadata(content)
        return Example(record.place, row, length, prompt.given, prompt.label, metadata, images)

    def _note(self, content: Content, length: int, stats: ChunkStats) -> None:
        super()._note(content, length, stats)
        if self._max_length - length < self._reply_limit(content):
            stats.short_rooms[self._max_length - length] += 1

    def _report(self, kept: int) -> None:
        super()._report(kept)
        rooms = self._stats.short_rooms
        if not rooms:
            return
        rows, least = count(rooms.total(), "row"), count(min(rooms), "token")
        effect = f"shortens the reply limit of {rows}, to as little as {least}"
        if self._is_deferred:
            effect = f"may shorten the reply limit of up to {rows}"
        say(f"{self._name}: --max-length {self._max_length} {effect}")

    def _reply_limit(self, content: Content) -> int:
        return fields.max_new_tokens(content.record) or self._max_new_tokens


class Targets(_Task):
    """Rows whose replies are given."""

    def __init__(self, name: str, encoder: Encoder) -> None:
        max_length = _max_length(encoder)
        super().__init__(name, encoder, max_length, f"more tokens than --max-length {max_length}")

    def _read(self, record: Record) -> list[Content]:
        return self._encoder.by_rounds(self._encoder.target_reader.read(record))

    def _encode(self, content: Content) -> Example:
        tokens, weights = self._encoder.encode_targets(content, self._longest)
        weights = list(weights) if content.images else weights  # they may be the content's own
        tokens, images = self._encoder.with_images(content, tokens, self._longest, weights)
        if content.weight != 1:
            weights = [content.weight * weight for weight in weights]
        # Nothing comes before the first token to predict it from.
        mask = [0, *map(bool, weights[1:])]
        row = Row(tokens, mask) if set(weights) <= {0, 1} else Row(tokens, mask, weights=weights)
        return Example(content.record.place, row, len(tokens), images=images)

    def _note(self, content: Content, length: int, stats: ChunkStats) -> None:
        super()._note(content, length, stats)
        if self._encoder.learns_nothing(content):
            stats.remarks.add(_NOTHING_TO_LEARN, content.record.place)

    def _report(self, kept: int) -> None:
        is_useless = self._stats.remarks.rows[_NOTHING_TO_LEARN] == kept
        if is_useless:
            del self._stats.remarks.rows[_NOTHING_TO_LEARN]
        super()._report(kept)
        if is_useless:
            raise InputError(
                f"{self._name}: no row has a token to learn; check its masks and weights"
            )


def _grammar_maker(encoder: Encoder) -> Callable[[list[int]], str]:
    """From a prompt to the grammar of its replies, which is empty if they are free."""
    options = encoder.options
    if not isinstance(options, SamplingOptions) or (rule := answer_rule_of(options)) is None:
        return lambda prompt: ""
    grammars = grammars_of(encoder.source, options.stop_token_ids)
    try:
        reply_grammar(grammars, "", rule)
    except InputError as error:
        raise InputError(
            f"{'--regex' if options.regex else '--response-format'}: {error}"
        ) from None

    def grammar_after(prompt: list[int]) -> str:
        ending = grammars.tokenizer.decode(prompt[-_PROMPT_ENDING:])
        return reply_grammar(grammars, ending, rule, is_chat=encoder.uses_template).text

    return grammar_after


def _metadata(content: Content) -> dict[str, Any]:
    record = content.record
    if content.form.name == VERL and "metadata" not in record.fields:
        return fields.verl_metadata(record)
    source = record.fields.get("data_source")
    return ({} if source is None else {"data_source": source}) | fields.metadata(record)


def _max_length(encoder: Encoder) -> int:
    context = encoder.source.info.max_positions
    wanted = encoder.options.max_length or context
    if wanted > context:
        raise InputError(f"--max-length {wanted} is more than the model's {context} positions")
    return wanted
