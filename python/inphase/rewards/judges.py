"""A judge for each of a run's sets, as one."""

from collections.abc import Sequence

from inphase import _engine
from inphase.data.dataset import Dataset
from inphase.data.mixture import set_of
from inphase.rewards.judge import Judge


class Judges:
    def __init__(self, data: Dataset, judges: Sequence[Judge]) -> None:
        self._data = data
        self._judges = judges
        self._owners: dict[int, Judge] = {}  # of the groups that await a verdict

    def submit(self, group: _engine.Group) -> None:
        self._owners[group.id] = self._judges[set_of(self._data, group.row)]
        self._owners[group.id].submit(group)

    def withdraw(self, id: int) -> None:
        self._owners.pop(id, self._judges[0]).withdraw(id)

    def verdicts(self, awaited: list[int]) -> list[_engine.Verdict]:
        found = [
            verdict
            for judge in self._judges
            for verdict in judge.verdicts([id for id in awaited if self._owners.get(id) is judge])
        ]
        for verdict in found:
            del self._owners[verdict.id]
        return found

    def close(self) -> None:
        for judge in self._judges:
            judge.close()
