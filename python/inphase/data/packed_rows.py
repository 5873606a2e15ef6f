"""The rows of a large set, held at about their size in the file."""

import marshal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from inphase._engine import InputError
from inphase.files import Record

T = TypeVar("T")

CHUNK_ROWS = 4096
_CHUNK_BYTES = 2**22


def packed_chunks(records: Iterable[Record]) -> Iterator[list[bytes]]:
    """Runs of rows. Those before a fault in the file are given first, as they may hold another."""
    chunk: list[bytes] = []
    size = 0
    try:
        for record in records:
            chunk.append(marshal.dumps((record.place, record.fields, record.unparsed)))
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
