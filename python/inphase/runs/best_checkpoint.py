"""best/ in a run's folder: the checkpoint with the best held-out score, safe from pruning."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from inphase._engine import InputError
from inphase.files import read_json_object
from inphase.runs.run_folder import replace_text
from inphase.runs.starting_copies import link_or_copy
from inphase.runtime.messages import brief, say, suggestion

FOLDER = "best"
_SCORE = "score.json"


def best_in(folder: Path) -> Path | None:
    """A crash may leave an earlier best beside the present one."""
    scores = sorted(folder.glob(f"step-*/{_SCORE}"), key=lambda path: path.stat().st_mtime_ns)
    return scores[-1].parent if scores else None


class BestCheckpoint:
    """Only the first rank has one."""

    def __init__(self, run: Path, metric: str, fingerprint: str) -> None:
        """`fingerprint` is that of the held-out rows. Scores on other rows do not compare."""
        self._run, self._metric = run, metric
        self._measure = {"metric": metric, "fingerprint": fingerprint}
        self._sign = -1 if metric.endswith("loss") else 1
        self._score: float | None = None
        self.folder = best_in(run / FOLDER)
        if self.folder is not None:
            kept = read_json_object(self.folder / _SCORE)
            if self._measure.items() <= kept.items() and isinstance(kept.get("score"), int | float):
                self._score = kept["score"]
            else:
                aside = self._set_aside(self.folder)
                say(f"{self.folder} was scored in another way, and is now in {aside}")
                self.folder = None

    def _set_aside(self, earlier: Path) -> Path:
        names = (self._run / f"{FOLDER}-earlier-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        return earlier.parent.rename(aside)

    def require_among(self, metrics: Mapping[str, float]) -> None:
        """Those from before training."""
        names = [name.replace("eval/before/", "eval/") for name in metrics]
        if self._metric not in names:
            hint = suggestion(self._metric, names) or f"; there are {', '.join(names)}"
            raise InputError(f"--keep-best {brief(self._metric)} is no held-out score{hint}")

    def is_beaten_by(self, metrics: Mapping[str, float | None]) -> bool:
        score = metrics.get(self._metric)
        if score is None or not math.isfinite(score):
            return False
        return self._score is None or self._sign * score > self._sign * self._score

    def keep(self, step: int, metrics: Mapping[str, float]) -> None:
        """The step's checkpoint has been saved. Hard links take no room until it is pruned."""
        name = f"step-{step:06}"
        saved, draft = self._run / "checkpoints" / name, self._run / f".inphase-partial-{FOLDER}"
        if not saved.is_dir():
            say(f"step {step} has the best {self._metric}, but could not be saved")
            return
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        for file in saved.iterdir():
            link_or_copy(file, draft / file.name)
        self._score = metrics[self._metric]
        facts = self._measure | {"step": step, "score": self._score}
        replace_text(draft / _SCORE, json.dumps(facts) + "\n")
        self.folder = self._run / FOLDER / name
        self.folder.parent.mkdir(exist_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)  # of a step that has been run again
        os.rename(draft, self.folder)
        for other in self.folder.parent.glob("step-*"):
            if other != self.folder:
                shutil.rmtree(other)

    def summary(self, out: Path, first_step: Mapping[str, float | None]) -> str:
        if self.folder is None or self._score is None:
            return f"no step has a finite {self._metric}, so none is kept as the best"
        text = (
            f"the best {self._metric}, {self._score:.4f}, is in {out / FOLDER / self.folder.name}"
        )
        before = first_step.get(self._metric.replace("eval/", "eval/before/", 1))
        if self.is_beaten_by({self._metric: before}):
            text += f"; the starting model's was better, at {before:.4f}"
        return text
