"""What the report shows of runs and of evaluations, as plain data."""

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.files import read_json_object
from inphase.hf.source import MARKER
from inphase.runs import eval_results, prompt_log
from inphase.runs.metadata import RunMetadata
from inphase.runs.report.prompt_history import PromptHistory
from inphase.runs.report.reply_sets import reply_sets
from inphase.runs.run_folder import Metrics, MetricsLog, check_folder
from inphase.runs.saved_replies import HELD_OUT, TRAINING, reply_files
from inphase.runtime.redaction import without_paths


class Contents:
    def __init__(self, runs: list[Path], reply_bytes: int) -> None:
        for run in runs:
            if (run / MARKER).exists():
                check_folder(run)
            elif not (run / eval_results.SCORES).exists():
                raise InputError(f"{run} is not the folder of a run, or of `inphase eval --out`")
        self._runs = dict(zip(_names(runs), runs, strict=True))
        self._histories = {run: PromptHistory(run) for run in runs}
        self._room = reply_bytes // len(runs)

    def version(self) -> str:
        """It changes whenever a run has written anything that is shown."""
        patterns = ["metrics.jsonl", "checkpoints/step-*"]
        patterns += [f"{name}/*.jsonl" for name in (TRAINING, HELD_OUT, prompt_log.FOLDER)]
        paths = sorted(
            x for run in self._runs.values() for each in patterns for x in run.glob(each)
        )
        facts = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]

    def read(self) -> list[dict[str, Any]]:
        return [
            {"name": name} | (self._of_run(run) if (run / MARKER).exists() else self._of_eval(run))
            for name, run in self._runs.items()
        ]

    def _of_run(self, run: Path) -> dict[str, Any]:
        files = reply_files(run / TRAINING), reply_files(run / HELD_OUT)
        return {
            "series": _series(MetricsLog(run, last_step=2**63, writes=False).steps),
            "options": _options(run),
            "sets": reply_sets(*files, self._room),
            "prompts": self._histories[run].read(),
        }

    def _of_eval(self, folder: Path) -> dict[str, Any]:
        scores = read_json_object(folder / eval_results.SCORES)
        replies = folder / eval_results.REPLIES
        return {
            "series": _series([{f"score/{name}": x for name, x in scores.items()} | {"step": 0}]),
            "options": {},
            "sets": reply_sets({}, {0: replies} if replies.exists() else {}, self._room),
            "prompts": None,
        }


def _names(runs: list[Path]) -> list[str]:
    """Each run's path from their common parent, so that the page shows no full path."""
    paths = [run.resolve() for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _series(steps: list[Metrics]) -> dict[str, list[list[float]]]:
    """For each metric, its steps and values. A score from before training stands at step 0."""
    series: dict[str, list[list[float]]] = {}
    for entry in steps:
        for name, value in entry.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                is_before = name.startswith("eval/before/")
                points = series.setdefault(name.replace("eval/before/", "eval/"), [])
                points.append([0 if is_before else entry["step"], float(f"{value:.6g}")])
    return {name: sorted(points) for name, points in series.items()}


def _options(run: Path) -> dict[str, str]:
    try:
        checkpoint = _engine.latest_checkpoint(str(run))
        options = RunMetadata.of_checkpoint(checkpoint).options if checkpoint else {}
    except InputError:  # the plots are still worth having
        return {}
    return {name: without_paths(json.dumps(value)).strip('"') for name, value in options.items()}
