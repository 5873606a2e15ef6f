"""One version of the trainer's weights, for as long as engines may need it."""

import asyncio
import shutil
from pathlib import Path

from inphase import _engine
from inphase.runtime import background


class Weights:
    def __init__(self, version: int, snapshot: _engine.WeightSnapshot, run: Path) -> None:
        self.version = version
        self.tensors = snapshot.tensors
        self._snapshot = snapshot
        self._root = folder_of_versions(run)
        self._written: asyncio.Future[Path] | None = None

    async def folder(self) -> Path:
        """Written once, however many engines ask."""
        self._written = self._written or asyncio.ensure_future(background.in_thread(self._write))
        return await asyncio.shield(self._written)

    def _write(self) -> Path:
        folder = self._root / str(self.version)
        self._root.mkdir(parents=True, exist_ok=True)
        for other in self._root.iterdir():
            # An engine may still be reading the version before.
            if other.name.isdecimal() and not 0 <= self.version - int(other.name) <= 1:
                shutil.rmtree(other, ignore_errors=True)
        self._snapshot.export(str(folder))
        return folder


def folder_of_versions(run: Path) -> Path:
    return run.absolute() / "engines" / "weights"
