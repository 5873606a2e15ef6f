"""Several sets as one. Their rows are numbered through, and the engine decides their order."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, overload

from inphase.data.dataset import Dataset, Example


class Mixture(Sequence[Example]):
    """A row that names no `data_source` gets its set's name as that."""

    def __init__(self, sets: Mapping[str, Dataset]) -> None:
        self._sets = list(sets.items())
        self._starts = [0, *accumulate(len(data.examples) for data in sets.values())]

    def set_of(self, row: int) -> int:
        return bisect_right(self._starts, row) - 1

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, row: int) -> Example: ...
    @overload
    def __getitem__(self, row: slice) -> list[Example]: ...

    def __getitem__(self, row: int | slice) -> Example | list[Example]:
        if isinstance(chosen := range(len(self))[row], range):
            return [self[each] for each in chosen]
        index = self.set_of(chosen)
        name, data = self._sets[index]
        example = data.examples[chosen - self._starts[index]]
        return replace(example, metadata={"data_source": name} | example.metadata)


def mixed(sets: Mapping[str, Dataset], choices: Sequence[Any]) -> Dataset:
    """`choices` are what else decides, for each set, which tokens a run meets and when."""
    fingerprints = [data.fingerprint for data in sets.values()]
    return Dataset(
        "--data-sets",
        Mixture(sets),
        hashlib.sha256(json.dumps([fingerprints, choices]).encode()).hexdigest(),
        "\n".join(data.recognised for data in sets.values()),
        any(data.has_images for data in sets.values()),
    )


def set_of(data: Dataset, row: int) -> int:
    return data.examples.set_of(row) if isinstance(data.examples, Mixture) else 0
