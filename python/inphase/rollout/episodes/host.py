"""Runs all episodes at once, and brings what they ask to a sampler."""

import asyncio
import queue
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING

from inphase import _engine
from inphase.data.mixture import set_of
from inphase.rewards.sample_maker import SampleMaker
from inphase.rewards.user_code import blamed
from inphase.rollout.episodes.episode import Episode, EpisodeRunner, Turn
from inphase.rollout.episodes.segments import Segment, segments_of
from inphase.runtime import background
from inphase.runtime.stopping import StopRequest
from inphase.serving.requests import Served

if TYPE_CHECKING:
    from inphase.rollout.engines.pool import EnginePool

# Seconds to wait for news before looking for a request to stop, or for the sampler's next replies.
_MOMENT = 0.02
_INSTANT = 0.002

_TurnId = tuple[int, int]  # the episode's number, and the request's among its own
_Request = tuple[_TurnId, _engine.Row]


class Host:
    """With a pool, episodes ask its engines. Without, the run's sampler calls `converse`."""

    def __init__(
        self,
        runners: Sequence[EpisodeRunner],
        makers: Sequence[SampleMaker],
        served: Served,
        stop: StopRequest,
        pool: "EnginePool | None" = None,
    ) -> None:
        """There is a runner and a maker for each of the data's sets."""
        self._runners = runners
        self._makers = makers
        self._served = served
        self._stop = stop
        self._pool = pool
        self._groups: dict[int, dict[Episode, Future[object]]] = {}
        # Without a pool: requests and the outcomes of ended episodes, as they come.
        self._events: queue.SimpleQueue[_Request | Future[object]] = queue.SimpleQueue()
        self._awaited: dict[_TurnId, Future[_engine.Reply]] = {}
        self._playing = 0

    def start(self, groups: list[_engine.Group]) -> None:
        ask = self._pool.ask if self._pool else self._ask
        for group in groups:
            runner, maker = self._of_set(group)
            playing = self._groups[group.id] = {}
            images = [image for _, image in maker.data.examples[group.row].images]
            for member in range(size := maker.group_size):
                sample = maker.blank(group, member)
                episode = Episode(group.id * size + member, group, sample, ask, images)
                playing[episode] = background.start(runner.play(episode))
                if self._pool is None:
                    self._playing += 1
                    playing[episode].add_done_callback(self._events.put)

    def converse(self, replies: dict[_TurnId, _engine.Reply]) -> tuple[list[_Request], int]:
        """Returns the new requests, and how many episodes have not ended."""
        for turn, reply in replies.items():
            if (awaited := self._awaited.pop(turn)).set_running_or_notify_cancel():
                awaited.set_result(reply)
        try:
            events = [self._events.get(timeout=_INSTANT)]
        except queue.Empty:
            return [], self._playing
        events += [self._events.get() for _ in range(self._events.qsize())]
        for outcome in (event for event in events if isinstance(event, Future)):
            self._playing -= 1
            outcome.result()  # a failure ends the run at once
        return [event for event in events if not isinstance(event, Future)], self._playing

    def finish(self, group: int) -> list[_engine.Sample]:
        playing = self._groups[group]
        is_done = False
        while not is_done:
            is_done = not wait(playing.values(), _MOMENT).not_done
            self._stop.raise_if_set()
            if self._pool is not None:
                self._pool.raise_if_failed()
        segments = []
        for episode, outcome in self._groups.pop(group).items():
            result = outcome.result()
            runner, maker = self._of_set(episode.group)
            with blamed(runner.title):
                segments += segments_of(result, episode, maker, self._served)
        extras = [segment.extras for segment in segments]
        carried = maker.keep(episode.group, extras, may_be_saved=True)
        return list(map(Segment.for_engine, segments, carried))

    def drop(self, group: int) -> None:
        for outcome in self._groups.pop(group).values():
            outcome.cancel()

    def close(self) -> None:
        for group in list(self._groups):
            self.drop(group)
        self._events, self._awaited, self._playing = queue.SimpleQueue(), {}, 0
        for runner in self._runners:
            with suppress(TimeoutError):
                background.start(runner.close()).result(timeout=5)

    def _of_set(self, group: _engine.Group) -> tuple[EpisodeRunner, SampleMaker]:
        index = set_of(self._makers[0].data, group.row)
        return self._runners[index], self._makers[index]

    async def _ask(self, episode: Episode, row: _engine.Row) -> Turn:
        turn = (episode.number, episode.requests - 1)
        awaited = self._awaited[turn] = Future[_engine.Reply]()
        self._events.put((turn, row))
        return Turn(row.tokens, await asyncio.wrap_future(awaited))
