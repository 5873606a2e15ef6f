"""`inphase report`: one page that needs no other file and no network. It changes no run."""

import base64
import hashlib
import json
import math
import os
from importlib import resources
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import ReportOptions
from inphase.hf.source import MARKER
from inphase.runs.metadata import RunMetadata
from inphase.runs.run_folder import MetricsLog, check_folder, replace_text
from inphase.runs.saved_replies import reply_files
from inphase.runtime.messages import say
from inphase.runtime.redaction import storable, without_paths

_MARK = b"<!doctype html>\n<!-- inphase report -->"


def report(options: ReportOptions, runs: list[str]) -> None:
    out = Path(options.out)
    if out.exists() and not _is_report(out):
        raise InputError(f"--out {out} exists and is not a report; choose another file")
    contents = _contents_of([Path(run) for run in runs], int(options.replies_mib * 2**20))
    try:
        replace_text(out, _page(contents))
    except OSError as error:
        raise InputError(f"cannot write --out {out}: {error.strerror}") from None
    say(f"the report is in {out}")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MARK)) in (_MARK, b"")


def _page(contents: object) -> str:
    def read(name: str) -> str:
        return (resources.files(__name__) / name).read_text(encoding="utf-8")

    script = "\n".join(map(read, ("elements.js", "plots.js", "replies.js", "page.js")))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Without a "<", no text can end the element that holds it.
    data = json.dumps(contents, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    parts = {"digest": digest, "style": read("page.css"), "script": script, "data": data}
    return read("page.html").format(**parts)


def _contents_of(runs: list[Path], reply_bytes: int) -> list[dict[str, Any]]:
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
    """Each run's path from their common parent, so that the page shows no full path."""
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
    """Evenly spaced steps, the last among them."""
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
