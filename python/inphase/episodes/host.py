"""Runs all episodes at once, and brings what they ask to a sampler."""

import asyncio
import queue
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from inphase import _engine, background
from inphase.episodes.episode import Episode, Player, Turn
from inphase.episodes.pieces import pieces_of
from inphase.sample_maker import SampleMaker
from inphase.serving.requests import Served
from inphase.stopping import StopRequest
from inphase.user_code import blamed

if TYPE_CHECKING:
    from inphase.engines.pool import EnginePool

# Seconds that requests wait for the episodes that are busy with something else, such as a tool.
_PATIENCE = 1.0
_MOMENT = 0.02


@dataclass(frozen=True)
class _Request:
    episode: int
    row: _engine.Row
    reply: Future[_engine.Reply] = field(default_factory=Future)


class Host:
    """With a pool, episodes ask its engines. Without, the run's sampler calls `converse`."""

    def __init__(
        self,
        player: Player,
        maker: SampleMaker,
        served: Served,
        stop: StopRequest,
        pool: "EnginePool | None" = None,
    ) -> None:
        self._player = player
        self._maker = maker
        self._served = served
        self._stop = stop
        self._pool = pool
        self._groups: dict[int, dict[Episode, Future[object]]] = {}
        self._events: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._asked: list[_Request] = []

    def start(self, groups: list[_engine.Group]) -> None:
        size, ask = self._maker.group_size, self._pool.ask if self._pool else self._ask
        for group in groups:
            playing = self._groups[group.id] = {}
            for member in range(size):
                sample = self._maker.blank(group, member)
                episode = Episode(group.id * size + member, group, sample, ask)
                playing[episode] = background.start(self._player.play(episode))
                if self._pool is None:
                    playing[episode].add_done_callback(lambda _: self._events.put(None))

    def converse(self, replies: list[_engine.Reply]) -> list[_engine.Row]:
        for request, reply in zip(self._asked, replies, strict=True):
            if request.reply.set_running_or_notify_cancel():
                request.reply.set_result(reply)
        # The order decides the random draws, and so must not depend on timing.
        self._asked = sorted(self._gather_requests(), key=lambda request: request.episode)
        return [request.row for request in self._asked]

    def finish(self, group: int) -> list[_engine.Sample]:
        playing = self._groups[group]
        is_done = False
        while not is_done:
            is_done = not wait(playing.values(), _MOMENT).not_done
            self._stop.raise_if_set()
            if self._pool is not None:
                self._pool.raise_if_failed()
        pieces = []
        for episode, outcome in self._groups.pop(group).items():
            result = outcome.result()
            with blamed(self._player.title):
                pieces += pieces_of(result, episode, self._maker, self._served)
        return pieces

    def drop(self, group: int) -> None:
        for outcome in self._groups.pop(group).values():
            outcome.cancel()

    def close(self) -> None:
        for group in list(self._groups):
            self.drop(group)
        self._asked, self._events = [], queue.SimpleQueue()
        with suppress(TimeoutError):
            background.start(self._player.close()).result(timeout=5)

    async def _ask(self, episode: Episode, prompt: list[int], limit: int) -> Turn:
        request = _Request(episode.number, _engine.Row(prompt, max_new_tokens=limit))
        self._events.put(request)
        return Turn(prompt, await asyncio.wrap_future(request.reply))

    def _gather_requests(self) -> list[_Request]:
        requests: list[_Request] = []
        deadline = None
        while True:
            self._stop.raise_if_set()
            with suppress(queue.Empty):
                if request := self._events.get(timeout=_MOMENT):
                    requests.append(request)
                    deadline = deadline or time.monotonic() + _PATIENCE
            if self._events.empty():
                is_late = deadline and time.monotonic() > deadline
                if self._are_all_waiting({each.episode for each in requests}) or is_late:
                    return requests

    def _are_all_waiting(self, askers: set[int]) -> bool:
        are_waiting = True
        for playing in self._groups.values():
            for episode, outcome in playing.items():
                if outcome.done():
                    outcome.result()  # a failure ends the run at once
                else:
                    are_waiting &= episode.number in askers
        return are_waiting
