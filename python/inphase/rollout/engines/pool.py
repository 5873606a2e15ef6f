"""The engines of a run: it hands out the episodes' requests, and asks again when one fails."""

import asyncio
import hashlib
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.distributed.ranks import rank_count
from inphase.rewards.user_code import name_of
from inphase.rollout.engines.client import Weights, folder_of_versions
from inphase.rollout.engines.member import Member
from inphase.rollout.engines.process import EngineProcess, gpus_for_engines
from inphase.rollout.episodes.episode import Episode, Turn
from inphase.runtime import background
from inphase.runtime.http_client import check_url
from inphase.serving.requests import Served

_SECONDS_BEFORE_ASKING_AGAIN = 0.05


class EnginePool:
    """Nothing starts before the first weights are published. `ask` runs on the background loop."""

    def __init__(self, options: TrainOptions, served: Served) -> None:
        _check(options)
        self._options = options
        self._served = served
        places: dict[str, EngineProcess | str] = {
            **{f"engine {n}": EngineProcess(options, served, n) for n in range(options.engines)},
            **{f"the engine at {name_of(url)}": url for url in options.engine_urls},
        }
        self._members = [
            Member(name, place, options, self._latest, self._announce)
            for name, place in places.items()
        ]
        self._weights: Weights | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        self._change = asyncio.Event()
        self._homes: WeakKeyDictionary[Episode, Member] = WeakKeyDictionary()
        self._last_seen_up = 0.0
        self._failure: InputError | None = None
        self._failures_told = 0

    def publish(self, version: int, snapshot: _engine.WeightSnapshot) -> None:
        async def publish() -> None:
            self._weights = Weights(version, snapshot, Path(self._options.out))
            self._last_seen_up = time.monotonic()
            self._supervisors = self._supervisors or [
                asyncio.ensure_future(member.supervise()) for member in self._members
            ]
            for member in self._members:
                member.wake()

        background.start(publish()).result()

    async def ask(self, episode: Episode, row: _engine.Row) -> Turn:
        prompt, parameters = row.tokens, self._parameters(episode, row.max_new_tokens)
        try:
            while True:
                member = self._homes[episode] = await self._choose(self._homes.get(episode))
                version = self._latest().version
                if (reply := await member.generate(prompt, parameters)) is not None:
                    self._last_seen_up = time.monotonic()
                    self._served.ids(reply.tokens, "an engine's reply")
                    return Turn(prompt, reply, version)
                await asyncio.sleep(_SECONDS_BEFORE_ASKING_AGAIN)
        except InputError as error:  # it ends the run, even if an agent swallows it
            self._failure = self._failure or error
            raise

    def raise_if_failed(self) -> None:
        for supervisor in self._supervisors:
            if supervisor.done():
                supervisor.result()
        if self._failure is not None:
            raise self._failure

    def take_metrics(self) -> dict[str, float]:
        told = self._failures_told
        self._failures_told = sum(member.failures for member in self._members)
        return {
            "rollout/engines_up": sum(member.is_up for member in self._members),
            "rollout/engine_failures": self._failures_told - told,
        }

    def close(self) -> None:
        async def end_all() -> None:
            for supervisor in self._supervisors:
                supervisor.cancel()
            await asyncio.gather(*self._supervisors, return_exceptions=True)

        if self._supervisors:
            with suppress(TimeoutError):
                background.start(end_all()).result(timeout=30)
            shutil.rmtree(folder_of_versions(Path(self._options.out)), ignore_errors=True)

    def _latest(self) -> Weights:
        assert self._weights is not None
        return self._weights

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    def _parameters(self, episode: Episode, limit: int) -> dict[str, Any]:
        """Its seed makes a reply the same on whichever engine, however often it is asked for."""
        options = self._options
        place = f"{options.seed} {episode.number} {episode.requests}".encode()
        return {
            "max_new_tokens": limit,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "top_k": options.top_k or -1,
            # Or an engine could take these from its own defaults, which the trainer lacks.
            **{"min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
            "stop_token_ids": [*self._served.source.stop_tokens, *options.stop_token_ids],
            **({"stop": list(options.stop)} if options.stop else {}),
            "sampling_seed": int.from_bytes(hashlib.sha256(place).digest()[:7], "little"),
        }

    async def _choose(self, home: Member | None) -> Member:
        """An episode stays where its history is cached. Otherwise the least busy one takes it."""
        while True:
            if home is not None and home.is_current:
                return home
            current = [member for member in self._members if member.is_current]
            best = min(current, key=lambda member: member.load, default=None)
            # Without a cap, the first engine to be ready would take every waiting request.
            if best is not None and best.load < self._fair_share():
                return best
            self._check_that_any_is_left()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._change.wait(), 1)

    def _fair_share(self) -> float:
        options = self._options
        living = sum(not member.is_given_up for member in self._members)
        return min(options.batch_size * options.group_size / living, 2 * options.max_sequences)

    def _check_that_any_is_left(self) -> None:
        if any(member.is_up for member in self._members):
            self._last_seen_up = time.monotonic()
        is_overdue = time.monotonic() - self._last_seen_up > self._options.engine_timeout
        if is_overdue or all(member.is_given_up for member in self._members):
            causes = "; ".join(f"{member.name}: {member.last_fault}" for member in self._members)
            raise InputError(f"no engine is left ({causes})")


def _check(options: TrainOptions) -> None:
    for url in options.engine_urls:
        check_url(url if url.startswith(("http://", "https://")) else "", "--engine-urls")
    if options.has_adapter and rank_count() > 1:
        raise InputError("with LoRA, engines need a trainer of one rank")
    if options.engines and options.device == "cuda" and not getattr(options, "dry_run", False):
        gpus_for_engines(options)
