"""What a client trains: one of many adapters on the served model, or all weights of a copy."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase.config.adapter_base import record_base
from inphase.config.options import TrainerOptions
from inphase.config.schema import with_defaults
from inphase.config.serve_options import ServeOptions
from inphase.serving.engine import Engine
from inphase.serving.requests import Refusal, Served, WholeWeights
from inphase.serving.tinker.datums import Pass
from inphase.serving.tinker.store import Run

MOST_RANK = 256
LORA_ALPHA = 32  # as the cookbook's learning rates assume
SECONDS_UNTIL_IDLE = 60.0

Write = Callable[[Path], None]  # it may run on any thread


@dataclass(frozen=True)
class Snapshot:
    """Weights to sample from, which never change."""

    write: Write
    adapter: _engine.FixedAdapter | None = None
    whole: WholeWeights | None = None


class Learner(ABC):
    """One client's weights, gradient and optimizer."""

    @abstractmethod
    async def run(self, work: Pass, backward: bool) -> _engine.DatumResult: ...

    @abstractmethod
    async def update(self, lr: float, settings: _engine.AdamW) -> _engine.UpdateReport: ...

    @abstractmethod
    async def zero_grad(self) -> None: ...

    @abstractmethod
    async def snapshot(self) -> Snapshot: ...

    @abstractmethod
    async def save(self, folder: Path, with_optimizer: bool) -> None: ...


class Learners(ABC):
    snapshots_in_memory: int
    snapshots_on_disk: int
    most_clients: int

    def __init__(
        self, engine: Engine, model: _engine.Model, served: Served, options: ServeOptions
    ) -> None:
        self.engine = engine
        self.model = model
        self.source = served.source
        self.takes_images = served.takes_images
        self.base = Snapshot(lambda _: None, whole=served.base_weights)
        self.options = options

    @abstractmethod
    async def open(self, run: Run, seed: int, start: Path | None, with_optimizer: bool) -> Learner:
        """New, or from the checkpoint in `start`."""

    @abstractmethod
    def read_snapshot(self, folder: Path) -> Snapshot:
        """It may run on any thread."""

    @abstractmethod
    def check_rank(self, rank: int) -> None: ...

    async def park_idle(self) -> None:
        """Moves what has not been used for a while to the host."""
        return


@dataclass(frozen=True)
class _Waiting:
    adapter: _engine.TrainedAdapter
    work: Pass
    backward: bool
    result: Future[_engine.DatumResult]


class Adapters(Learners):
    """The methods that are not async belong to the engine's thread, unless they say otherwise."""

    snapshots_on_disk = 256

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.snapshots_in_memory = 4 * self.options.max_adapters
        self.most_clients = self.options.max_clients
        self._waiting: deque[_Waiting] = deque()
        self._last_use: dict[_engine.TrainedAdapter, float] = {}  # of those on the device

    def check_rank(self, rank: int) -> None:
        if not 0 < rank <= MOST_RANK:
            more = "; rank 0 trains all weights, on a server started with --all-weights"
            raise Refusal(f"the rank must be from 1 to {MOST_RANK}, got {rank}{more * (rank == 0)}")

    async def open(self, run: Run, seed: int, start: Path | None, with_optimizer: bool) -> Learner:
        def make() -> _engine.TrainedAdapter:
            if start is None:
                targets = self._targets(run)
                state = _engine.AdapterState.fresh(self.model, run.rank, LORA_ALPHA, targets, seed)
            else:
                state = _engine.AdapterState.read(self.model, str(start), with_optimizer)
            return _engine.TrainedAdapter(self.model, state)

        return _Adapter(self, await asyncio.to_thread(make), run.base_model)

    def read_snapshot(self, folder: Path) -> Snapshot:
        return self.snapshot_of(
            _engine.AdapterState.read(self.model, str(folder)).fixed(self.model)
        )

    def snapshot_of(self, fixed: _engine.FixedAdapter) -> Snapshot:
        return Snapshot(lambda folder: self.write(fixed.state(), folder, ""), fixed)

    def write(self, state: _engine.AdapterState, folder: Path, base_name: str) -> None:
        state.write(str(folder), self.model, base_name)
        record_base(folder, vars(self.options))

    async def run(
        self, adapter: _engine.TrainedAdapter, work: Pass, backward: bool
    ) -> _engine.DatumResult:
        """Passes that come while the engine is busy are run together."""
        waiting = _Waiting(adapter, work, backward, Future())
        self._waiting.append(waiting)
        await self.engine.run(self._run_waiting)
        return await asyncio.wrap_future(waiting.result)

    async def park_idle(self) -> None:
        def park() -> None:
            for adapter, used in list(self._last_use.items()):
                if time.monotonic() - used > SECONDS_UNTIL_IDLE:
                    self._park(adapter)

        await self.engine.run(park)

    def make_room(self, *wanted: _engine.TrainedAdapter) -> None:
        """Keeps at most `--max-adapters` on the device."""
        for adapter in wanted:
            self._last_use.pop(adapter, None)
            self._last_use[adapter] = time.monotonic()
        for adapter in list(self._last_use)[: -self.options.max_adapters]:
            self._park(adapter)

    def _park(self, adapter: _engine.TrainedAdapter) -> None:
        adapter.park()
        del self._last_use[adapter]

    def _run_waiting(self) -> None:
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        most = self.options.max_adapters
        for backward in (False, True):
            alike = [each for each in taken if each.backward == backward]
            for first in range(0, len(alike), most):
                self._run_together(alike[first : first + most], backward)

    def _run_together(self, batch: list[_Waiting], backward: bool) -> None:
        try:
            self.make_room(*(each.adapter for each in batch))
            requests = [_engine.DatumRequest(x.work.data, x.work.loss, x.adapter) for x in batch]
            tokens = self.options.pass_tokens
            results = _engine.run_on_adapters(self.model, requests, backward, tokens)
        except Exception as error:
            for each in batch:
                each.result.set_exception(error)
            return
        for each, result in zip(batch, results, strict=True):
            each.result.set_result(result)

    def _targets(self, run: Run) -> list[str]:
        """It may run on any thread."""

        def is_wanted(module: str) -> bool:
            if module == "lm_head":
                return run.train_unembed
            return run.train_mlp if re.search(r"\.mlp\.", module) else run.train_attn

        if not (targets := [*filter(is_wanted, _engine.adapter_modules(self.model))]):
            raise Refusal("train_attn, train_mlp and train_unembed leave nothing to train")
        return targets


@dataclass(frozen=True)
class _Adapter(Learner):
    all: Adapters
    adapter: _engine.TrainedAdapter
    base_name: str

    async def run(self, work: Pass, backward: bool) -> _engine.DatumResult:
        return await self.all.run(self.adapter, work, backward)

    async def update(self, lr: float, settings: _engine.AdamW) -> _engine.UpdateReport:
        def update() -> _engine.UpdateReport:
            self.all.make_room(self.adapter)
            return self.adapter.update(lr, settings)

        return await self.all.engine.run(update)

    async def zero_grad(self) -> None:
        await self.all.engine.run(self.adapter.zero_grad)

    async def snapshot(self) -> Snapshot:
        state = await self.all.engine.run(self.adapter.snapshot)
        return self.all.snapshot_of(await asyncio.to_thread(state.fixed, self.all.model))

    async def save(self, folder: Path, with_optimizer: bool) -> None:
        state = await self.all.engine.run(partial(self.adapter.state, with_optimizer))
        await asyncio.to_thread(self.all.write, state, folder, self.base_name)


class WholeModels(Learners):
    """The served model takes on whichever weights are sampled from, one set at a time."""

    snapshots_in_memory = 2
    snapshots_on_disk = 4
    most_clients = 1

    def check_rank(self, rank: int) -> None:
        if rank != 0:
            raise Refusal("this server was started with --all-weights, so the rank must be 0")

    async def open(self, run: Run, seed: int, start: Path | None, with_optimizer: bool) -> Learner:
        names = "model", "device", "dtype", "exact", "microbatch_tokens"
        values = {name: getattr(self.options, name) for name in names}
        values |= {"balance_loss_coef": 0.0, "vision": "frozen" if self.takes_images else "auto"}
        options = with_defaults(TrainerOptions, values)

        def make() -> _engine.Trainer:
            is_state = start is not None and not (start / "config.json").exists()
            folder = self.source.folder if start is None or is_state else start
            trainer = _engine.Trainer(str(folder), options, _engine.Mesh())
            if is_state:
                trainer.load(_engine.read_checkpoint(str(start)))
                if not with_optimizer:
                    trainer.reset_optimizer()
            return trainer

        return _WholeModel(self, await self.engine.run(make))

    def read_snapshot(self, folder: Path) -> Snapshot:
        load = partial(_engine.reload_weights, self.model, str(folder))
        return Snapshot(lambda _: None, whole=WholeWeights(load))


@dataclass(frozen=True)
class _WholeModel(Learner):
    all: WholeModels
    trainer: _engine.Trainer

    async def run(self, work: Pass, backward: bool) -> _engine.DatumResult:
        request = _engine.DatumRequest(work.data, work.loss)
        return await self.all.engine.run(
            partial(_engine.run_on_trainer, self.trainer, request, backward)
        )

    async def update(self, lr: float, settings: _engine.AdamW) -> _engine.UpdateReport:
        return await self.all.engine.run(
            partial(_engine.update_trainer, self.trainer, lr, settings)
        )

    async def zero_grad(self) -> None:
        await self.all.engine.run(self.trainer.zero_grad)

    async def snapshot(self) -> Snapshot:
        weights = await self.all.engine.run(self.trainer.snapshot)
        load = partial(_engine.replace_weights, self.all.model, weights.tensors)
        return Snapshot(lambda folder: weights.export(str(folder)), whole=WholeWeights(load))

    async def save(self, folder: Path, with_optimizer: bool) -> None:
        if with_optimizer:
            await self.all.engine.run(partial(self.trainer.save, str(folder), "{}"))
        else:
            await asyncio.to_thread((await self.snapshot()).write, folder)
