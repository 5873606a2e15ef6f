"""The server's folder: each client's run, with its checkpoints."""

import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from inphase._engine import InputError
from inphase.files import read_json_object
from inphase.runtime.messages import brief
from inphase.serving.requests import Refusal

FORMAT_VERSION = 1
STATE, SAMPLER, EXTERNAL = "weights", "sampler_weights", "external_weights"
_KINDS = {STATE: "training", SAMPLER: "sampler", EXTERNAL: "external"}
_MARKER = "inphase-tinker.json"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:+=-]{0,127}")


def checked_name(name: str, what: str) -> str:
    """It can be nothing but one visible entry of a folder."""
    if not _NAME.fullmatch(name):
        raise Refusal(
            f"{what} must be up to 128 letters, digits and _ . : + = -, and begin with a letter, "
            f"a digit or _; got {brief(name)}"
        )
    return name


@dataclass(frozen=True)
class Place:
    """Of a checkpoint."""

    run: str
    kind: str
    name: str

    def __post_init__(self) -> None:
        checked_name(self.run, "a run's id")
        checked_name(self.name, "a checkpoint's name")
        if self.kind not in _KINDS:
            raise Refusal(f"a checkpoint is among {', '.join(_KINDS)}, not {brief(self.kind)}")

    @classmethod
    def parse(cls, path: str) -> Self:
        parts = path.removeprefix("tinker://").split("/")
        if len(parts) != 3 or not path.startswith("tinker://"):
            raise Refusal(f"a checkpoint's path is tinker://RUN/KIND/NAME, got {brief(path)}")
        return cls(*parts)

    def __str__(self) -> str:
        return f"tinker://{self.run}/{self.kind}/{self.name}"


@dataclass(frozen=True)
class Run:
    id: str
    base_model: str  # as the client calls it
    model_fingerprint: str
    rank: int  # 0 trains all weights
    train_attn: bool
    train_mlp: bool
    train_unembed: bool
    user_metadata: dict[str, Any] | None


class Store:
    def __init__(self, folder: Path) -> None:
        self._runs = folder / "runs"
        self._scratch = folder / "scratch"

    @classmethod
    @contextmanager
    def claimed(cls, out: Path) -> Iterator[Self]:
        """`out` must be new, empty, or such a folder that no other server uses."""
        marker = out / _MARKER
        if not marker.exists() and out.exists() and (out.is_file() or any(out.iterdir())):
            raise InputError(f"{out} holds something other than a server's runs; use a new --out")
        out.mkdir(parents=True, exist_ok=True)
        with open(marker, "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another server is using {out}") from None
            if lock.tell() == 0:
                print(json.dumps({"format_version": FORMAT_VERSION}), file=lock, flush=True)
            if read_json_object(marker).get("format_version") != FORMAT_VERSION:
                raise InputError(f"{out} was written by a later inphase; upgrade")
            store = cls(out.absolute())
            shutil.rmtree(store._scratch, ignore_errors=True)
            for folder in (store._runs, store._scratch):
                folder.mkdir(exist_ok=True)
            _sync(marker, out)
            try:
                yield store
            finally:
                shutil.rmtree(store._scratch, ignore_errors=True)

    def new_scratch(self) -> Path:
        """A path that nothing has yet, and that does not outlast the server."""
        return self._scratch / uuid.uuid4().hex

    def add_run(self, run: Run) -> None:
        staged = self.new_scratch()
        for kind in _KINDS:
            (staged / kind).mkdir(parents=True)
        (staged / "run.json").write_text(json.dumps(asdict(run), indent=2))
        self.move_in(staged, self._runs / checked_name(run.id, "a run's id"))

    def move_in(self, staged: Path, destination: Path) -> None:
        _sync(*staged.iterdir(), staged)
        staged.rename(destination)
        _sync(destination.parent)

    def run(self, id: str) -> Run:
        path = self._runs / checked_name(id, "a run's id") / "run.json"
        if not path.exists():
            raise Refusal(f"there is no run {id}", 404)
        return Run(**read_json_object(path))

    def run_ids(self) -> list[str]:
        """The newest first."""
        found = sorted(self._runs.glob("*/run.json"), key=lambda path: -path.stat().st_mtime)
        return [path.parent.name for path in found]

    def last_change(self, run: str) -> datetime:
        return max(map(_time_of, (self._runs / run).iterdir()))

    def folder(self, place: Place) -> Path:
        return self._runs / place.run / place.kind / place.name

    def existing(self, place: Place) -> Path:
        if not self.folder(place).is_dir():
            raise Refusal(f"there is no checkpoint {place}", 404)
        return self.folder(place)

    def annotate(self, place: Place, user_metadata: dict[str, str] | None) -> None:
        staged = self.new_scratch()
        staged.write_text(json.dumps({"user_metadata": user_metadata}))
        _sync(staged)
        staged.rename(self._note(place))

    def delete(self, place: Place) -> None:
        shutil.rmtree(self.existing(place).rename(self.new_scratch()))
        self._note(place).unlink(missing_ok=True)

    def checkpoints(self, run: Run) -> list[dict[str, Any]]:
        """As the SDK lists them, the oldest first."""
        folders = (each for kind in _KINDS for each in (self._runs / run.id / kind).iterdir())
        places = [Place(run.id, x.parent.name, x.name) for x in folders if _NAME.fullmatch(x.name)]
        return sorted((self._described(run, each) for each in places), key=lambda x: x["time"])

    def _described(self, run: Run, place: Place) -> dict[str, Any]:
        folder, note = self.folder(place), self._note(place)
        return {
            "checkpoint_id": f"{place.kind}/{place.name}",
            "checkpoint_type": _KINDS[place.kind],
            "time": _time_of(folder).isoformat(timespec="microseconds"),
            "tinker_path": str(place),
            "size_bytes": sum(file.stat().st_size for file in folder.iterdir()),
            "base_model": run.base_model,
            **(read_json_object(note) if note.exists() else {}),
        }

    def _note(self, place: Place) -> Path:
        return self.folder(place).with_name(f".{place.name}.json")


def _time_of(path: Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
