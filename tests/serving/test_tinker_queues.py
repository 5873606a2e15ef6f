"""The training server's queues: passes that share a batch, idle adapters, and a lost request."""

import asyncio
import time

import torch
from inphase import _engine
from inphase.config.schema import with_defaults
from inphase.config.serve_options import ServeOptions
from inphase.hf.source import ModelSource
from inphase.serving.engine import Engine
from inphase.serving.requests import Served
from inphase.serving.tinker import futures, learners
from inphase.serving.tinker.datums import Pass
from inphase.serving.tinker.store import Run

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
