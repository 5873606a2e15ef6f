"""The steps and evaluations of a run on preferences, with the reference's part in them."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial

import torch

from inphase import _engine
from inphase.data.dataset import Dataset
from inphase.data.preferences import preferences_at
from inphase.files import Location
from inphase.runtime.stopping import StopRequest
from inphase.training.evaluation import Scored

Metrics = dict[str, float]
Read = Callable[[list[int]], list[_engine.Preference]]

# The starting model is read from its folder once for so many steps, and is not kept in between.
STEPS_SCORED_AHEAD = 64
_EVALUATED_AT_ONCE = 512
_WITH_IMAGES_AT_ONCE = 32


class PreferenceSteps:
    """All ranks make the same calls. `check_start` raises if the starting model has changed."""

    def __init__(
        self,
        run: _engine.Run,
        read: Read,
        should_stop: Callable[[], bool],
        check_start: Callable[[], None] = lambda: None,
    ) -> None:
        self._run = run
        self._stage = _engine.PreferenceStage(run)
        self._read = read
        self._should_stop = should_stop
        self._check_start = check_start
        self._ahead: deque[tuple[torch.Tensor, float]] = deque()  # with the seconds that they took

    def step(self) -> Metrics:
        run, stage = self._run, self._stage
        if stage.has_reference and not self._ahead:
            steps = stage.rows_ahead(1 if stage.keeps_reference else STEPS_SCORED_AHEAD)
            self._ahead.extend(self.score_reference(self._read, steps))
        scores, seconds = self._ahead.popleft() if self._ahead else (None, 0.0)
        run.begin_step()
        metrics = run.end_step(stage.update(self.batch(self._read, *stage.rows_ahead(1)), scores))
        if scores is not None:
            metrics["perf/ref_log_probs_time"] = seconds
            metrics["perf/step_time"] += seconds
        return metrics

    def batch(self, read: Read, rows: list[int]) -> _engine.PreferenceBatch:
        if self._run.mesh.any(self._should_stop()):
            raise _engine.Interrupted
        own = [rows[place] for place in self._stage.places_to_read(len(rows))]
        found: list[_engine.Preference] = []
        self._run.mesh.together(lambda: found.extend(read(own)))
        return self._stage.batch(found, len(rows))

    def score_reference(
        self, read: Read, batches: list[list[int]]
    ) -> Iterator[tuple[torch.Tensor, float]]:
        """Each batch's scores, if the loss has a reference, and the seconds that they took."""
        if not self._stage.has_reference:
            return
        started = time.perf_counter()
        if not self._stage.keeps_reference:
            self._run.mesh.together(self._check_start)
        reference = self._stage.reference()
        for rows in batches:
            yield self.batch(read, rows).score(reference), time.perf_counter() - started
            started = time.perf_counter()


class PreferenceEvaluation(Scored):
    """The training loss and its metrics, on held-out preferences."""

    def __init__(self, name: str, data: Dataset) -> None:
        self.name = name or Location.parse(data.name).title
        self.data = data
        self.steps: PreferenceSteps  # set once the run is open
        self._reference: list[torch.Tensor] = []

    def measure(self, model: _engine.Model, stop: StopRequest, scores: bool = True) -> Metrics:
        read, rows = partial(preferences_at, self.data), list(range(len(self.data.examples)))
        size = _WITH_IMAGES_AT_ONCE if self.data.has_images else _EVALUATED_AT_ONCE
        parts = [rows[at : at + size] for at in rows[::size]]
        if not self._reference:
            self._reference = [each for each, _ in self.steps.score_reference(read, parts)]
        sums: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        for index, part in enumerate(parts):
            reference = self._reference[index] if self._reference else None
            results = self.steps.batch(read, part).evaluate(reference)
            for name, mean in results.items():
                counted = len(part) * _share_of_rows(name, results)
                sums.update({name: mean * counted})
                counts.update({name: counted})
        return {name: sums[name] / counts[name] for name in dict.fromkeys(["loss", *sums])}


def _share_of_rows(name: str, results: Metrics) -> float:
    """Some of KTO's metrics are means over one kind of row."""
    if "desirable_ratio" not in results or not name.endswith(("/chosen", "/rejected")):
        return 1
    ratio = results["desirable_ratio"]
    return ratio if name.endswith("/chosen") else 1 - ratio
