"""The training server's queues: shared batches, idle adapters, and lost requests and clients."""

import asyncio
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest
import torch
from inphase import _engine
from inphase.config.schema import with_defaults
from inphase.config.serve_options import ServeOptions
from inphase.hf.source import ModelSource
from inphase.serving.engine import Engine
from inphase.serving.requests import Refusal, Served
from inphase.serving.tinker import futures, learners, routes, sessions
from inphase.serving.tinker.datums import Pass
from inphase.serving.tinker.store import Run
from tinker import types

ONES = torch.ones(2)
DATUM = _engine.Datum([1, 2], [], [2, 3], ONES, ONES, ONES, ONES)
WORK = Pass([DATUM], [(2,)], _engine.DatumLoss("cross_entropy"))


def test_waiting_passes_share_a_batch_and_idle_adapters_leave(models, monkeypatch):
    options = with_defaults(ServeOptions, {"model": "", "device": "cpu", "max_adapters": 2})
    source, batches, run = ModelSource(str(models[0])), [], _engine.run_on_adapters
    model = source.load(options, many_adapters=True)

    def note_batch(model, requests, *more):
        batches.append(len(requests))
        return run(model, requests, *more)

    async def train():
        engine = Engine(_engine.Service(model, 64, _engine.SamplingOptions(cache_bytes=2**24)), 8)
        try:
            adapters = learners.Adapters(engine, model, Served(source, 64), options)
            settings = Run("a", "", "", 4, True, True, True, None)
            clients = [await adapters.open(settings, seed, None, False) for seed in range(3)]
            busy = engine.run(lambda: time.sleep(0.2))
            await asyncio.gather(busy, *(client.run(WORK, True) for client in clients))
            assert [client.adapter.is_parked for client in clients] == [True, False, False]
            monkeypatch.setattr(learners, "SECONDS_UNTIL_IDLE", 0)
            await adapters.park_idle()
            assert all(client.adapter.is_parked for client in clients)
        finally:
            engine.close()
            await engine.ended

    monkeypatch.setattr(_engine, "run_on_adapters", note_batch)
    asyncio.run(train())
    assert batches == [2, 1]


def test_a_request_that_never_comes_is_given_up_but_a_slow_one_is_not(monkeypatch):
    monkeypatch.setattr(futures, "SECONDS_FOR_A_LATE_REQUEST", 0.02)
    events = []

    async def take_turns():
        turns = futures.Turns(on_gap=lambda: events.append("gap"))

        def take(number):
            async def work():
                await asyncio.sleep(0.06)
                events.append(number)

            return turns.take(number, work)

        await asyncio.gather(*map(take, (5, 2, 1, 4)))
        assert (turns.has_seen(3), turns.has_seen(6)) == (True, False)

    asyncio.run(take_turns())
    assert events == [1, 2, "gap", 4, 5]


def sessions_for_one_client(monkeypatch):
    monkeypatch.setattr(sessions, "SECONDS_UNTIL_GONE", 0.5)
    options = SimpleNamespace(model="m", model_name=None, max_requests=8)
    kind = MagicMock(most_clients=1, options=options, open=AsyncMock(), park_idle=AsyncMock())
    return sessions.Sessions(kind, MagicMock())


def test_a_new_client_waits_to_learn_whether_the_one_in_its_place_is_gone(monkeypatch):
    server = sessions_for_one_client(monkeypatch)

    def create(session):
        asked = types.CreateModelRequest(session_id=session, model_seq_id=0, base_model="m")
        return server.create_client(asked)

    async def compete():
        first = await create(holder := server.open())
        asyncio.get_running_loop().call_later(0.05, server.hear_from, holder)
        with pytest.raises(Refusal, match="limit of 1 training clients"):
            await create(server.open())
        assert server.client(first).run.id == first
        await create(server.open())
        with pytest.raises(Refusal, match="its session has ended"):
            server.client(first)

    asyncio.run(compete())


def test_the_sampling_of_a_silent_session_stops(monkeypatch):
    server = sessions_for_one_client(monkeypatch)
    monkeypatch.setattr(routes, "SECONDS_BETWEEN_CHORES", 0.02)
    api = routes.TinkerRoutes(server, None, None)

    async def abandon():
        await anext(chores := api.chores(None))
        silent, alive = server.open(), server.open()
        ids = f"{silent}:sample:0:1", f"{silent}:train:0:1", f"{alive}:sample:0:1"
        for id in ids:
            api._futures.start(id, asyncio.Event().wait)
        for _ in range(8):
            await asyncio.sleep(0.1)
            server.hear_from(alive)
        stopped, *running = [await api._futures.result(id, 0) for id in ids]
        assert ("fell silent" in stopped["error"], running) == (True, [None, None])
        await anext(chores, None)

    asyncio.run(abandon())
