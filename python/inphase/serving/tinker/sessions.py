"""The server's sessions, with the training and sampling clients that each has opened."""

import asyncio
import os
import secrets
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from tinker import types

from inphase.runtime.messages import brief
from inphase.serving.requests import Refusal
from inphase.serving.tinker.clients import Client
from inphase.serving.tinker.learners import Learners, Snapshot
from inphase.serving.tinker.snapshots import Key, Snapshots
from inphase.serving.tinker.store import EXTERNAL, SAMPLER, STATE, Place, Run, Store

SECONDS_OF_SILENCE = 24 * 3600  # after which a session's unsaved weights are dropped
# The SDK sends a heartbeat every 10 seconds, and says nothing when its program ends. After this
# long without one, a session's sampling stops, and a full server gives its place to another.
SECONDS_UNTIL_GONE = 60.0


@dataclass(frozen=True)
class Sampler:
    base_model: str
    weights: Key | None  # None is the base model


@dataclass
class _Session:
    last_heard: float = field(default_factory=time.monotonic)
    clients: set[str] = field(default_factory=set)
    samplers: set[str] = field(default_factory=set)


class Sessions:
    def __init__(self, learners: Learners, store: Store) -> None:
        self.learners = learners
        self.store = store
        self.snapshots = Snapshots(learners, store)
        self.model_name = learners.options.model_name or learners.options.model
        self._fingerprint = learners.source.fingerprint()
        self._sessions: dict[str, _Session] = {}
        self._clients: dict[str, Client] = {}
        self._samplers: dict[str, Sampler] = {}
        self._opening = asyncio.Lock()

    def open(self) -> str:
        self._sessions[id := uuid.uuid4().hex] = _Session()
        return id

    def hear_from(self, id: str) -> _Session:
        if id not in self._sessions:
            raise Refusal("the session has ended, or the server was restarted", 404)
        self._sessions[id].last_heard = time.monotonic()
        return self._sessions[id]

    async def close(self, id: str) -> None:
        session = self._sessions.pop(id, _Session())
        for client in session.clients:
            self._clients.pop(client, None)
        for sampler in session.samplers:
            del self._samplers[sampler]
            await self.snapshots.drop(sampler)

    async def close_silent(self, seconds: float) -> None:
        for id, session in list(self._sessions.items()):
            if time.monotonic() - session.last_heard > seconds:
                await self.close(id)

    def is_gone(self, id: str) -> bool:
        session = self._sessions.get(id)
        return session is None or time.monotonic() - session.last_heard > SECONDS_UNTIL_GONE

    def client(self, id: str) -> Client:
        if id not in self._clients:
            raise Refusal(
                f"there is no training client {brief(id)}: its session has ended, or the server "
                "was restarted. Make a new one from a saved state",
                404,
            )
        return self._clients[id]

    async def create_client(self, asked: types.CreateModelRequest) -> str:
        self._check_model(asked.base_model)
        _check_optimizer(asked.optimizer_config)
        lora = asked.lora_config or types.LoraConfig(rank=0)
        parts = lora.train_attn, lora.train_mlp, lora.train_unembed
        id = client_id(asked.session_id, asked.model_seq_id)
        run = Run(id, asked.base_model, self._fingerprint, lora.rank, *parts, asked.user_metadata)
        seed = secrets.randbits(63) if lora.seed is None else lora.seed % 2**64
        return await self._add_client(asked.session_id, run, seed, None, with_optimizer=False)

    async def load_client(self, asked: types.LoadWeightsRequest) -> str:
        place = Place.parse(asked.path)
        saved, folder = self._saved(place)
        _check_optimizer(asked.optimizer_config)
        if place.kind == EXTERNAL or (asked.optimizer and place.kind != STATE):
            raise Refusal(f"{place} is not from save_state, and has no state to train on from")
        if asked.base_model:
            self._check_model(asked.base_model)
        id = client_id(asked.session_id, asked.model_seq_id)
        run = replace(saved, id=id, user_metadata=asked.user_metadata)
        return await self._add_client(asked.session_id, run, 0, folder, asked.optimizer)

    def create_sampler(self, asked: types.CreateSamplingSessionRequest) -> str:
        sampler = self.sampler_of(asked.base_model, asked.model_path)
        return self._add_sampler(asked.session_id, asked.sampling_session_seq_id, lambda _: sampler)

    def create_unnamed_sampler(self, client: Client, number: int) -> str:
        session = session_of(client.run.id)
        return self._add_sampler(session, number, lambda id: Sampler(client.run.base_model, id))

    def sampler_of(self, base_model: str | None, path: str | None) -> Sampler:
        if base_model or not path:
            self._check_model(base_model or "")
        if not path:
            return Sampler(base_model or "", None)
        place = Place.parse(path)
        saved, _ = self._saved(place)
        if place.kind != SAMPLER:
            raise Refusal(f"{place} is not from save_weights_for_sampler")
        return Sampler(saved.base_model, place)

    def sampler(self, id: str) -> Sampler:
        if id not in self._samplers:
            raise Refusal("the sampling client's session has ended, or the server restarted", 404)
        self.hear_from(session_of(id))
        return self._samplers[id]

    async def weights_of(self, sampler: Sampler) -> Snapshot:
        key = sampler.weights
        return self.learners.base if key is None else await self.snapshots.get(key)

    def _add_sampler(self, session: str, number: int, make: Callable[[str], Sampler]) -> str:
        self.hear_from(session).samplers.add(id := f"{session}:sample:{number}")
        self._samplers.setdefault(id, make(id))
        return id

    async def _add_client(
        self, session: str, run: Run, seed: int, start: Path | None, with_optimizer: bool
    ) -> str:
        self.learners.check_rank(run.rank)
        async with self._opening:
            self.hear_from(session)
            if run.id in self._clients:
                return run.id
            await self._make_room(session)
            learner = await self.learners.open(run, seed, start, with_optimizer)
            await asyncio.to_thread(self.store.add_run, run)
            self.hear_from(session).clients.add(run.id)
            self._clients[run.id] = Client(run, learner, self.store, self.snapshots)
        return run.id

    async def _make_room(self, asker: str) -> None:
        """Waits until one of the others is gone, or all have shown that they are not."""
        most, asked = self.learners.most_clients, time.monotonic()
        while len(self._clients) >= most:
            others = {session_of(client) for client in self._clients} - {asker}
            heard, quietest = min(
                ((self._sessions[id].last_heard, id) for id in others), default=(asked, "")
            )
            if heard >= asked:
                raise Refusal(
                    f"the server has its limit of {most} training clients; close a ServiceClient"
                )
            await (self.close(quietest) if self.is_gone(quietest) else asyncio.sleep(0.2))

    def _saved(self, place: Place) -> tuple[Run, Path]:
        run = self.store.run(place.run)
        if run.model_fingerprint != self._fingerprint:
            raise Refusal(f"{place} was trained on other weights than this server's")
        self.learners.check_rank(run.rank)
        return run, self.store.existing(place)

    def _check_model(self, name: str) -> None:
        source = self.learners.source
        if name not in (self.model_name, self.learners.options.model, source.name) and (
            os.path.normpath(name) != os.path.normpath(source.name)
        ):
            raise Refusal(f"this server has {self.model_name}, and not {brief(name)}")


def client_id(session: str, number: int) -> str:
    """The SDK works this out for itself."""
    return f"{session}:train:{number}"


def session_of(id: str) -> str:
    """Of a client, a sampler, or one of their requests."""
    return id.partition(":")[0]


def _check_optimizer(config: object) -> None:
    if getattr(config, "type", "adamw") != "adamw":
        raise Refusal("this server's only optimizer is AdamW")
