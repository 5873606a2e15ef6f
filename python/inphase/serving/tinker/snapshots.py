"""The weights that sampling clients use. Recent ones are in memory, and the others on disk."""

import asyncio
import shutil
from pathlib import Path

from inphase.serving.requests import Refusal
from inphase.serving.tinker.learners import Learners, Snapshot
from inphase.serving.tinker.store import Place, Store

Key = Place | str  # a checkpoint, or the sampling session of weights that have no name


class Snapshots:
    """The SDK never says when it is done with unnamed weights, so the least recently used go."""

    def __init__(self, learners: Learners, store: Store) -> None:
        self._learners = learners
        self._store = store
        self._in_memory: dict[Key, Snapshot] = {}  # the least recently used first
        self._on_disk: dict[str, Path] = {}  # likewise
        self._disk = asyncio.Lock()

    async def add(self, key: Key, snapshot: Snapshot) -> None:
        self._in_memory[key] = snapshot
        if len(self._in_memory) <= self._learners.snapshots_in_memory:
            return
        async with self._disk:
            while len(self._in_memory) > self._learners.snapshots_in_memory:
                oldest, weights = next(iter(self._in_memory.items()))
                if isinstance(oldest, str) and oldest not in self._on_disk:
                    await asyncio.to_thread(weights.write, folder := self._store.new_scratch())
                    self._on_disk[oldest] = folder
                self._in_memory.pop(oldest, None)
            only_on_disk = [each for each in self._on_disk if each not in self._in_memory]
            for old in only_on_disk[: -self._learners.snapshots_on_disk]:
                await self.drop(old)

    async def get(self, key: Key) -> Snapshot:
        if isinstance(key, str) and key in self._on_disk:
            self._on_disk[key] = self._on_disk.pop(key)
        if key not in self._in_memory:
            async with self._disk:
                if key not in self._in_memory:
                    read = self._learners.read_snapshot
                    self._in_memory[key] = await asyncio.to_thread(read, self._folder(key))
        snapshot = self._in_memory.pop(key)
        await self.add(key, snapshot)
        return snapshot

    async def drop(self, key: Key) -> None:
        self._in_memory.pop(key, None)
        if isinstance(key, str) and key in self._on_disk:
            await asyncio.to_thread(shutil.rmtree, self._on_disk.pop(key))

    def _folder(self, key: Key) -> Path:
        if isinstance(key, Place):
            return self._store.existing(key)
        if key not in self._on_disk:
            kept = self._learners.snapshots_in_memory + self._learners.snapshots_on_disk
            raise Refusal(
                f"these weights had no name, and only the {kept} most recently used of those are "
                "kept; give them one with save_weights_for_sampler"
            )
        return self._on_disk[key]
