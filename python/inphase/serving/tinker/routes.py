"""The routes by which the SDK opens clients, trains and samples."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pydantic
from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf.message import DecodeError
from tinker import types
from tinker.proto import tinker_public_pb2 as wire

from inphase.data.encoder import Encoder
from inphase.runtime.messages import printable
from inphase.serving.requests import Fields, Refusal, Served
from inphase.serving.tinker import sessions as limits
from inphase.serving.tinker.clients import Client
from inphase.serving.tinker.datums import read_pass
from inphase.serving.tinker.futures import Futures, Result
from inphase.serving.tinker.sampling import MOST_SAMPLES, read_request, sample_group
from inphase.serving.tinker.sessions import Sessions, client_id, session_of
from inphase.serving.web import read_as, read_body, read_json

PREFIX = "/api/v1"
Json = dict[str, Any]
Asked = TypeVar("Asked", bound=pydantic.BaseModel)

_SECONDS_OF_A_POLL = 30  # the SDK gives up on one after 45
SECONDS_BETWEEN_CHORES = 10.0
# Sent in order, a step's first piece can be trained while the others are on their way.
_CLIENT_CONFIG = {"parallel_fwdbwd_chunks": False}


def parsed(kind: type[Asked], body: object) -> Asked:
    try:
        return kind.model_validate(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise Refusal(printable(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")) from None


def answering(kind: type[Asked], answer: Callable[[Asked], Json]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.json_response(answer(await read_as(request, partial(parsed, kind))))

    return handle


def _always(answer: Json) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return web.json_response(answer)

    return handle


class TinkerRoutes:
    def __init__(self, sessions: Sessions, served: Served, encoder: Encoder) -> None:
        self._sessions = sessions
        self._served = served
        self._encoder = encoder
        self._futures = Futures(sessions.learners.options.max_requests)

    def routes(self) -> list[web.RouteDef]:
        model = {"model_name": self._sessions.model_name, "trainable": True, "sampleable": True}
        model["max_context_length"] = self._served.context
        gets = {
            "healthz": _always({"status": "ok"}),
            "get_server_capabilities": _always({"supported_models": [model]}),
            "samplers/{id}": self._describe_sampler,
        }
        posts = {
            "client/config": _always(_CLIENT_CONFIG),
            "client/dynamic_config": _always({}),
            "telemetry": _always({"status": "accepted"}),  # and it goes nowhere
            "create_session": self._create_session,
            "session_heartbeat": answering(types.SessionHeartbeatRequest, self._heartbeat),
            "sessions/{id}/finish": self._finish_session,
            "create_model": answering(types.CreateModelRequest, self._create_model),
            "load_weights": answering(types.LoadWeightsRequest, self._load_weights),
            "get_info": answering(types.GetInfoRequest, self._describe_client),
            "forward_backward": self._forward_backward,
            "optim_step": self._in_turn(types.OptimStepRequest, Client.optim_step),
            "save_weights": self._in_turn(types.SaveWeightsRequest, Client.save_state),
            "save_weights_for_sampler": self._in_turn(
                types.SaveWeightsForSamplerRequest, self._save_for_sampler
            ),
            "save_weights_external": self._in_turn(
                types.SaveWeightsExternalRequest, Client.save_external
            ),
            "create_sampling_session": answering(
                types.CreateSamplingSessionRequest,
                lambda asked: {"sampling_session_id": self._sessions.create_sampler(asked)},
            ),
            "asample": answering(types.SampleRequest, self._sample),
            "retrieve_future": self._retrieve,
        }
        return [
            *(web.get(f"{PREFIX}/{path}", handler) for path, handler in gets.items()),
            *(web.post(f"{PREFIX}/{path}", handler) for path, handler in posts.items()),
        ]

    async def chores(self, app: web.Application) -> AsyncIterator[None]:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(SECONDS_BETWEEN_CHORES)
                self._futures.forget_old()
                self._futures.stop(self._is_abandoned_sampling)
                await self._sessions.close_silent(limits.SECONDS_OF_SILENCE)
                await self._sessions.learners.park_idle()

        task = asyncio.create_task(repeat())
        yield
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    def _is_abandoned_sampling(self, id: str) -> bool:
        return ":sample:" in id and self._sessions.is_gone(session_of(id))

    async def _create_session(self, request: web.Request) -> web.Response:
        return web.json_response({"type": "create_session", "session_id": self._sessions.open()})

    def _heartbeat(self, asked: types.SessionHeartbeatRequest) -> Json:
        self._sessions.hear_from(asked.session_id)
        return {"type": "session_heartbeat"}

    async def _finish_session(self, request: web.Request) -> web.Response:
        await asyncio.shield(self._sessions.close(request.match_info["id"]))
        return web.json_response({})

    def _create_model(self, asked: types.CreateModelRequest) -> Json:
        async def create() -> Result:
            return {"type": "create_model", "model_id": await self._sessions.create_client(asked)}

        return self._start_client(client_id(asked.session_id, asked.model_seq_id), create)

    def _load_weights(self, asked: types.LoadWeightsRequest) -> Json:
        async def load() -> Result:
            id = await self._sessions.load_client(asked)
            return {"type": "load_weights", "model_id": id, "path": asked.path}

        return self._start_client(client_id(asked.session_id, asked.model_seq_id), load)

    def _start_client(self, id: str, work: Callable[[], Awaitable[Result]]) -> Json:
        self._futures.start(f"{id}:0", work)
        return {"request_id": f"{id}:0", "model_id": id}

    def _describe_client(self, asked: types.GetInfoRequest) -> Json:
        run = self._sessions.client(asked.model_id).run
        model = {"arch": self._served.source.info.model_type, "model_name": run.base_model}
        lora = {"is_lora": run.rank > 0, "lora_rank": run.rank or None}
        return {"model_id": run.id, "model_name": run.base_model, "model_data": model, **lora}

    def _queue(
        self, model: str, number: int | None, work: Callable[[Client], Awaitable[Result]]
    ) -> Json:
        """Even a request that will be refused takes its turn, or the next would wait for it."""
        client = self._sessions.client(model)
        number = number or client.turns.number_after_all()
        if not client.turns.has_seen(number):
            take = partial(client.turns.take, number, partial(work, client))
            self._futures.start(f"{model}:{number}", take)
        return {"request_id": f"{model}:{number}", "model_id": model}

    def _in_turn(
        self, kind: type[Asked], work: Callable[[Client, Asked], Awaitable[Result]]
    ) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            fields = Fields(body := await read_json(request))
            model, number = fields.get("model_id", str, ""), fields.integer("seq_id", None, low=1)

            async def run(client: Client) -> Result:
                return await work(client, parsed(kind, body))

            return web.json_response(self._queue(model, number, run))

        return handle

    async def _forward_backward(self, request: web.Request) -> web.Response:
        try:
            asked = wire.ForwardBackwardRequest.FromString(await read_body(request))
        except DecodeError:
            raise Refusal("the body is not the protobuf of a ForwardBackwardRequest") from None
        if asked.seq_id < 0:
            raise Refusal("seq_id counts from 1")
        read = partial(asyncio.to_thread, read_pass, asked, self._served, self._encoder)
        work = partial(Client.take_pass, read=read, backward=not asked.forward_only)
        return web.json_response(self._queue(asked.model_id, asked.seq_id, work))

    async def _save_for_sampler(
        self, client: Client, asked: types.SaveWeightsForSamplerRequest
    ) -> Result:
        if asked.kind != "snapshot":
            raise Refusal("a sampler's weights stay as they were saved; there are no inflight ones")
        if asked.path is not None or asked.sampling_session_seq_id is None:
            return await client.save_for_sampler(asked.path or "", asked.user_metadata)
        sampler = self._sessions.create_unnamed_sampler(client, asked.sampling_session_seq_id)
        return await client.share_with_sampler(sampler)

    async def _describe_sampler(self, request: web.Request) -> web.Response:
        sampler = self._sessions.sampler(id := request.match_info["id"])
        path = None if isinstance(sampler.weights, str | None) else str(sampler.weights)
        return web.json_response(
            {"sampler_id": id, "base_model": sampler.base_model, "model_path": path}
        )

    def _sample(self, asked: types.SampleRequest) -> Json:
        sessions, engine, count = self._sessions, self._sessions.learners.engine, asked.num_samples
        most = min(MOST_SAMPLES, sessions.learners.options.max_requests)
        if not 0 < count <= most:
            raise Refusal(f"num_samples must be from 1 to {most}, got {count}")
        if asked.sampling_session_id is None:
            sampler = sessions.sampler_of(asked.base_model, asked.model_path)
        else:
            sampler = sessions.sampler(asked.sampling_session_id)
        is_numbered = asked.sampling_session_id is not None and asked.seq_id is not None
        id = f"{asked.sampling_session_id}:{asked.seq_id}" if is_numbered else uuid.uuid4().hex

        async def sample() -> Result:
            request = await asyncio.to_thread(read_request, asked, self._served, self._encoder)
            weights = await sessions.weights_of(sampler)
            request = replace(request, adapter=weights.adapter, whole_weights=weights.whole)
            return await sample_group(request, count, engine.sample_in_turn, self._served)

        self._futures.start(id, sample)
        return {"request_id": id, "sample_sequence_ids": [f"{id}:{n}" for n in range(count)]}

    async def _retrieve(self, request: web.Request) -> web.Response:
        id = Fields(await read_json(request)).get("request_id", str, "")
        result = await self._futures.result(id, _SECONDS_OF_A_POLL)
        if result is None:
            pending = {"type": "try_again", "request_id": id, "queue_state": "active"}
            return web.json_response(pending, status=408)
        if isinstance(result, bytes):
            return web.Response(body=result, content_type="application/x-protobuf")
        return web.json_response(result)
