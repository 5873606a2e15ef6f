"""A run's folder: its lock, its metrics, and what its checkpoint says of its start."""

import fcntl
import glob
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.files import read_json_object
from inphase.hf.source import MARKER
from inphase.runs.metadata import RunMetadata
from inphase.runs.starting_copies import COPIES

FORMAT = 1

Metrics = dict[str, Any]

_locked: set[int] = set()  # descriptors


def check_folder(folder: Path) -> None:
    """Raise unless the folder is missing, empty or a run that this version can read."""
    try:
        if not folder.exists():
            return
        if not folder.is_dir():
            raise InputError(f"--out {folder} is a file, not a folder")
        names = os.listdir(folder)
    except OSError as error:
        raise InputError(f"cannot use --out {folder}: {error.strerror}") from None
    if MARKER not in names:
        if names:
            raise InputError(f"--out {folder} is not empty and holds no run; choose a new folder")
        return
    # An empty marker belongs to a run that is only just starting.
    if (folder / MARKER).stat().st_size:
        version = read_json_object(folder / MARKER).get("format")
        if version != FORMAT:
            raise InputError(
                f"{folder} holds a run in format {version}, but this inphase reads format {FORMAT}"
            )


def check_exports_vacant(save_hf: str, run: Path) -> None:
    """A run replaces its own exports under --save-hf, and must find no others there."""
    pattern = glob.escape(save_hf).replace("{rollout_id}", "[0-9]*")
    if re.search(r"\{.*\}", save_hf.replace("{rollout_id}", "")):
        raise InputError(f"--save-hf {save_hf} may hold no other field than {{rollout_id}}")
    own = [run / name for name in ("checkpoints", "best", "adapter", *COPIES)]
    if any(map(Path(save_hf).resolve().is_relative_to, map(Path.resolve, own))):
        raise InputError(f"--save-hf {save_hf} is within a folder that the run needs for itself")
    for path in glob.glob(pattern):
        if not os.path.isdir(path) or os.listdir(path):
            raise InputError(f"--save-hf would replace {path}; choose a new folder")


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Hold the folder for this process alone. A run that wrote nothing leaves nothing behind."""
    check_folder(folder)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker = (folder / MARKER).open("a")
    except OSError as error:
        raise InputError(f"cannot write to --out {folder}: {error.strerror}") from None
    with marker:
        try:
            # The system drops this kind of lock when its process dies, so it is never stale.
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {folder}") from None
        _locked.add(marker.fileno())
        try:
            if marker.tell() == 0:
                print(json.dumps({"format": FORMAT}), file=marker, flush=True)
                os.fsync(marker.fileno())
            yield
        finally:
            _locked.discard(marker.fileno())
            if {*os.listdir(folder)} - {*COPIES} == {MARKER}:
                for name in COPIES:
                    shutil.rmtree(folder / name, ignore_errors=True)
                (folder / MARKER).unlink()
                with suppress(OSError):  # a parent that another run has since come to share
                    for path in created:
                        path.rmdir()


def _drop_locks() -> None:
    """A forked child shares its parent's locks, and would keep them if the run were killed."""
    while _locked:
        with open(os.devnull, "w") as nothing:
            os.dup2(nothing.fileno(), _locked.pop(), inheritable=False)


os.register_at_fork(after_in_child=_drop_locks)


class MetricsLog:
    """metrics.jsonl: one object for each step that the weights have been through."""

    def __init__(self, folder: Path, last_step: int, writes: bool = True) -> None:
        """Steps after `last_step` were never saved and will be run again, so they are cut."""
        self._writes = writes
        self._path = folder / "metrics.jsonl"
        self.steps: list[Metrics] = []
        if self._path.exists():
            self.steps = [entry for entry in self._read() if entry["step"] <= last_step]
            self._rewrite()

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        self.steps.append({"step": step, **json_safe(metrics)})
        if not self._writes:
            return
        with open(self._path, "a", encoding="utf-8") as file:
            print(json.dumps(self.steps[-1]), file=file, flush=True)
            # The step's checkpoint comes next, and must not reach the disk before this line.
            os.fsync(file.fileno())

    def amend_last(self, metrics: Mapping[str, float]) -> None:
        self.steps[-1] |= json_safe(metrics)
        self._rewrite()

    def _read(self) -> Iterator[Metrics]:
        # What follows the last line feed is empty, or a line that a crash cut short.
        *lines, _ = self._path.read_bytes().split(b"\n")
        for number, line in enumerate(lines, start=1):
            try:
                entry = json.loads(line)
            except ValueError:
                entry = None
            if isinstance(entry, dict) and isinstance(entry.get("step"), int):
                yield entry
            elif line.strip():
                raise InputError(f"{self._path}:{number}: not a step's metrics; remove the line")

    def _rewrite(self) -> None:
        if self._writes:
            replace_text(self._path, "".join(json.dumps(entry) + "\n" for entry in self.steps))


def replace_text(path: Path, text: str) -> None:
    """Atomically, so that a crash leaves the old text or the new."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        with open(draft, "w", encoding="utf-8") as file:
            print(text, end="", file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def json_safe(metrics: Mapping[str, float]) -> Metrics:
    """JSON has no NaN or infinity, so they become null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def first_revision(run: Path, model: str) -> str | None:
    """The commit at which the run took this model from the hub, which may have moved on since."""
    checkpoint = None if os.path.exists(model) else _engine.latest_checkpoint(str(run))
    metadata = RunMetadata.of_checkpoint(checkpoint) if checkpoint else None
    return metadata.model_revision if metadata and metadata.model == model else None


def began_sparing_experts(run: Path) -> bool:
    checkpoint = _engine.latest_checkpoint(str(run))
    return checkpoint is not None and RunMetadata.of_checkpoint(checkpoint).spares_experts
