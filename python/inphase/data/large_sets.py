"""A large set's rows: held at about their size in the file, and tokenized as late as possible."""

import copy
import itertools
import json
import marshal
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from inphase._engine import InputError
from inphase.data.content import Content
from inphase.data.encoder import Encoder, unencodable
from inphase.files import Record
from inphase.hf.template import Message
from inphase.hf.tokenizer import UNCOUNTED, utf8_size

T = TypeVar("T")

CHUNK_ROWS = 4096
_CHUNK_BYTES = 2**22
_BATCH_ROWS = 256
_SLACK_TOKENS = 32  # for what a template adds to only some texts, such as a think block
_TOOL_GROWTH = 4  # templates write tools and calls as indented JSON, or as XML


def packed_chunks(records: Iterable[Record]) -> Iterator[list[bytes]]:
    """The rows before an error in the file are yielded first, as they may hold an earlier one."""
    chunk: list[bytes] = []
    size = 0
    try:
        for record in records:
            chunk.append(
                marshal.dumps((record.place, record.fields, record.unparsed, record.folder))
            )
            size += len(chunk[-1])
            if len(chunk) == CHUNK_ROWS or size >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
    except InputError:
        yield chunk
        raise
    yield chunk


def unpacked(row: bytes) -> Record:
    return Record(*marshal.loads(row))


class EncodedOnDemand(Sequence[T]):
    """A row that is learnt in parts is listed once for each, and `parts` has their numbers."""

    def __init__(
        self, rows: list[bytes], parts: Mapping[int, int], encode: Callable[[Record, int], T]
    ) -> None:
        self._length = len(rows)

        @lru_cache(maxsize=4096)  # a step asks for its rows again, for their rewards
        def encoded(index: int) -> T:
            return encode(unpacked(rows[index]), parts.get(index, 0))

        self._encoded = encoded

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._encoded(each) for each in range(len(self))[index]]
        return self._encoded(range(len(self))[index])


class LengthBounds:
    """Finds which rows fit a length, while tokenizing as few of them as it can.

    A token stands for at least one byte, and a template adds the same to all chats with the same
    sequence of roles. So a row has at most as many tokens as its texts have bytes, plus the tokens
    of any other row of that shape. The first of each shape goes through `measure`, which encodes it
    in full, and so finds the chats that a template refuses.
    """

    def __init__(self, encoder: Encoder, limit: int, measure: Callable[[Content], int]) -> None:
        self._encoder = encoder
        self._limit = limit
        self._measure = measure
        self._shortest: dict[Hashable, int] = {}
        self._repeats: dict[Hashable, int] = {}

    def branch(self) -> "LengthBounds":
        """A copy, whose further shapes this one does not learn."""
        other = copy.copy(self)
        other._shortest, other._repeats = dict(self._shortest), dict(self._repeats)
        return other

    def of(self, contents: Iterable[Content]) -> Iterator[tuple[Content, int]]:
        """Each row with an upper bound of its length. A bound above the limit is exact."""
        rows = iter(contents)
        while batch := list(itertools.islice(rows, _BATCH_ROWS)):
            yield from zip(batch, self._of_batch(batch), strict=True)

    def _of_batch(self, batch: list[Content]) -> list[int]:
        shortest, repeats = self._shortest, self._repeats
        bounds = []
        doubtful: dict[int, Hashable] = {}
        for index, content in enumerate(batch):
            if self._encoder.has_image_tokens(content):
                bounds.append(self._measure(content))
                continue
            if content.ids is not None:
                bounds.append(len(content.ids))
                continue
            shape, size = _outline(content)
            if shape not in shortest:
                if (length := self._measure(content)) == UNCOUNTED:
                    bounds.append(length)
                    continue
                shortest[shape] = length
                repeats[shape] = self._encoder.repeats(content)
            bounds.append(size * repeats[shape] + shortest[shape] + _SLACK_TOKENS)
            if bounds[-1] > self._limit:
                doubtful[index] = shape
        if doubtful:
            lengths = self._encoder.lengths([batch[index] for index in doubtful], self._limit)
            for (index, shape), length in zip(doubtful.items(), lengths, strict=True):
                bounds[index] = length
                shortest[shape] = min(shortest[shape], length)
        return bounds


def _outline(content: Content) -> tuple[Hashable, int]:
    """The row's shape, and the bytes of its texts."""
    try:
        if content.segments:
            return len(content.segments), sum(utf8_size(text) for text, _ in content.segments)
        given_shape, size = _part_outline(content.given)
        answer_shape, answer_size = _part_outline(content.answer or "")
        if content.tools:
            size += _json_size(content.tools)
    except InputError as error:
        raise unencodable(content, error) from None
    variables = json.dumps(content.variables, default=repr) if content.variables else ""
    shape = given_shape, answer_shape, bool(content.tools), content.continues, variables
    return shape, size + answer_size


def _part_outline(part: str | list[Message]) -> tuple[Hashable, int]:
    if isinstance(part, str):
        return None, utf8_size(part)
    shape: list[Hashable] = []
    size = 0
    for message in part:
        # What a template drops of a turn can depend on whether it has text, or a thought.
        shape.append((message["role"], not message["content"], "</think>" in message["content"]))
        size += utf8_size(message["content"])
        if len(message) > 2:
            for key, value in message.items():
                if key not in ("role", "content"):
                    shape.append((key, len(value) if isinstance(value, list) else None))
                    size += utf8_size(value) if isinstance(value, str) else _json_size(value)
    return tuple(shape), size


def _json_size(value: object) -> int:
    return _TOOL_GROWTH * utf8_size(json.dumps(value, ensure_ascii=False, default=repr))
