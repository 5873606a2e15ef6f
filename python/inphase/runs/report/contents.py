"""What a report shows of each run. A run may still be going, so nothing of it is changed."""

import json
import math
import os
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.hf.source import MARKER
from inphase.runs.metadata import RunMetadata
from inphase.runs.run_folder import MetricsLog, check_folder
from inphase.runs.saved_replies import reply_files
from inphase.runtime.redaction import storable, without_paths


def contents_of(runs: list[Path], reply_bytes: int) -> list[dict[str, Any]]:
    for run in runs:
        if not (run / MARKER).exists():
            raise InputError(f"{run} is not the folder of a run")
        check_folder(run)
    return [
        {
            "name": name,
            "series": _series(run),
            "options": _options(run),
            **_replies(run, reply_bytes // len(runs)),
        }
        for run, name in zip(runs, _names(runs), strict=True)
    ]


def _names(runs: list[Path]) -> list[str]:
    """The shortest that tell the runs apart, and say nothing else of where they lie."""
    paths = [run.resolve() for run in runs]
    common = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(common)) for path in paths]


def _series(run: Path) -> dict[str, list[list[float]]]:
    """For each metric, its steps and values. A score from before training stands at step 0."""
    series: dict[str, list[list[float]]] = {}
    for entry in MetricsLog(run, last_step=2**63, writes=False).steps:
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


def _replies(run: Path, room: int) -> dict[str, Any]:
    files = reply_files(run)
    sizes = {step: path.stat().st_size for step, path in files.items()}
    steps = list(files)
    count = len(steps)
    while count and sum(sizes[step] for step in _spaced(steps, count)) > room:
        count = min(count - 1, count * 9 // 10)
    groups = {step: _read_groups(files[step]) for step in _spaced(steps, count)}
    return {"groups": {step: each for step, each in groups.items() if each}, "saved": len(steps)}


def _spaced(steps: list[int], count: int) -> list[int]:
    """They end with the last."""
    last = len(steps) - 1
    return [steps[last - last * n // max(count - 1, 1)] for n in reversed(range(count))]


def _read_groups(path: Path) -> list[Any]:
    groups = []
    # What follows the last line feed is empty, or is still being written.
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
        try:
            group = json.loads(line, parse_constant=str)
            is_whole = all(isinstance(reply, dict) for reply in group["replies"])
        except (ValueError, KeyError, TypeError, RecursionError):
            is_whole = False
        if not is_whole:
            raise InputError(f"{path}:{number}: not a group of replies; remove the line")
        for reply in group["replies"]:  # older files hold an exception's whole line
            if reply.get("failure"):
                reply["failure"] = storable(str(reply["failure"]))
        groups.append(group)
    return groups
