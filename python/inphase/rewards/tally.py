"""Means of the rewards' numbers, in all and by data source.

Each group gives sums and counts, which can be added up over groups and ranks before `means`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from inphase import _engine
from inphase.rewards.outcome import Outcome, as_metric_name
from inphase.runtime.messages import say

_SUM, _COUNT = "sum of ", "count of "
_MOST_NAMES = 256  # of numbers, and of sources

Metrics = dict[str, float]


def data_source_of(metadata: Mapping[str, Any]) -> str:
    source = metadata.get("data_source")
    return "" if source is None or source == "" else as_metric_name(source)


def by_episode(members: Iterable[int], outcomes: Iterable[Outcome]) -> list[Outcome]:
    """An episode's segments count once. One that lacks a reward is left out."""
    segments = defaultdict(list)
    for member, outcome in zip(members, outcomes, strict=True):
        segments[member].append(outcome)
    return [_mean_of(own) for own in segments.values() if not any(x.failure for x in own)]


def _mean_of(outcomes: list[Outcome]) -> Outcome:
    names = dict.fromkeys(name for each in outcomes for name in each.numbers)
    return Outcome(
        fmean(each.number for each in outcomes),
        numbers={
            x: fmean(each.numbers[x] for each in outcomes if x in each.numbers) for x in names
        },
        is_right=all(each.is_right for each in outcomes),
    )


class Tally:
    def __init__(self) -> None:
        self._known: dict[str, set[str]] = defaultdict(set)

    def sums(self, episodes: list[Outcome], source: str) -> Metrics:
        """Of one group."""
        values: dict[str, list[float]] = defaultdict(list)
        for episode in episodes:
            for name, number in episode.numbers.items():
                if self._admits("numbers of rewards", name):
                    values[f"reward/{name}"].append(number)
        rates = _engine.pass_rates([[float(episode.is_right) for episode in episodes]])
        values |= {name: [rate] for name, rate in rates.items()}
        sums: Metrics = {}
        if source and episodes and self._admits("data sources", source):
            own = values | {"reward": [episode.number for episode in episodes]}
            values |= {f"source/{source}/{name}": numbers for name, numbers in own.items()}
            sums[f"source/{source}/groups"] = 1
        for name, numbers in values.items():
            sums |= {_SUM + name: sum(numbers), _COUNT + name: len(numbers)}
        return sums

    def _admits(self, kind: str, name: str) -> bool:
        """A name for each row would swamp the logs."""
        known = self._known[kind]
        if name not in known and len(known) < _MOST_NAMES:
            known.add(name)
            if len(known) == _MOST_NAMES:
                say(f"only the first {_MOST_NAMES} {kind} are logged by name")
        return name in known


def means(metrics: Mapping[str, float]) -> tuple[Metrics, Metrics]:
    """The metrics, with each sum and its count replaced by their mean; and apart, pass@k."""
    found: Metrics = {}
    rates: Metrics = {}
    for name, value in metrics.items():
        if name.startswith(_SUM):
            own = name.removeprefix(_SUM)
            (rates if own.startswith("pass@") else found)[own] = value / metrics[_COUNT + own]
        elif not name.startswith(_COUNT):
            found[name] = value
    return found, rates
