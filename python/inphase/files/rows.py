"""The rows that `--data` means, one after the other."""

import itertools
from collections import deque
from collections.abc import Iterator

from inphase.files.formats import file_records
from inphase.files.locations import Location
from inphase.files.record import Record
from inphase.runtime.messages import count, say


def read_records(path: str, prompt_key: str = "prompt", held_out: bool = False) -> Iterator[Record]:
    """`prompt_key` helps to find a table's header, and `held_out` picks a folder's split."""
    location = Location.parse(path)
    files = location.files(held_out)
    records = itertools.chain.from_iterable(
        file_records(name, file, prompt_key) for name, file in files.items()
    )
    if location.start is None and location.stop is None:
        return records
    return _sliced(path, records, location.start or 0, location.stop)


def _sliced(name: str, records: Iterator[Record], start: int, stop: int | None) -> Iterator[Record]:
    """As a list is sliced, but in one pass, which holds back only the rows counted from the end."""
    total = 0
    if start < 0:
        tail = deque(enumerate(records), maxlen=-start)
        total = tail[-1][0] + 1 if tail else 0
        wanted = range(total)[start:stop]
        yield from (record for index, record in tail if index in wanted)
    else:
        lag = -min(stop or 0, 0)
        waiting: deque[Record] = deque()
        for total, record in enumerate(itertools.islice(records, None if lag else stop), start=1):
            if total > start:
                waiting.append(record)
            if len(waiting) > lag:
                yield waiting.popleft()
    if stop != 0 and total < max(abs(start), stop or 0):
        say(f"{name}: the slice reaches past the {count(total, 'row')} that there are")
