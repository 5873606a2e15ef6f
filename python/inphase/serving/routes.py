"""The server's routes for sampling and for steering it."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from inphase.data.encoder import Encoder
from inphase.serving.engine import Engine
from inphase.serving.openai_api import ChatCompletion, TextCompletion, model_list
from inphase.serving.requests import Fields, Refusal, Served
from inphase.serving.sglang_api import Generation
from inphase.serving.web import Exchange, read_as, read_json, respond

_SECONDS_TO_BE_HEALTHY = 20
_PAUSES = ("abort", "retract", "in_place")


class Routes:
    def __init__(self, engine: Engine, served: Served, encoder: Encoder, name: str) -> None:
        self._engine = engine
        self._served = served
        self._encoder = encoder
        self._name = name

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/generate", self._sampling(Generation)),
            web.post("/v1/completions", self._sampling(TextCompletion)),
            web.post("/v1/chat/completions", self._sampling(ChatCompletion, self._encoder)),
            web.get("/v1/models", self._models),
            web.get("/v1/loads", self._loads),
            web.get("/health", self._is_listening),
            web.get("/health_generate", self._is_working),
            web.get("/model_info", self._info),
            web.get("/get_model_info", self._info),
            web.post("/abort_request", self._abort),
            web.post("/pause_generation", self._pause),
            web.post("/continue_generation", self._continue),
            web.get("/flush_cache", self._flush),
            web.post("/flush_cache", self._flush),
        ]

    def _sampling(self, kind: Callable[..., Exchange], *arguments: object) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            exchange = await read_as(request, partial(kind, self._served, *arguments))
            return await respond(request, exchange, self._engine.sample)

        return handle

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response(model_list(self._name, self._served))

    async def _loads(self, request: web.Request) -> web.Response:
        return web.json_response({"loads": [await self._engine.status()]})

    async def _is_listening(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _is_working(self, request: web.Request) -> web.Response:
        try:
            await asyncio.wait_for(self._engine.status(), _SECONDS_TO_BE_HEALTHY)
        except TimeoutError:
            raise Refusal(f"no step has ended for {_SECONDS_TO_BE_HEALTHY} s", 503) from None
        return web.Response()

    async def _info(self, request: web.Request) -> web.Response:
        return web.json_response(
            {
                "engine": "inphase",
                "model_path": self._name,
                "model_type": self._served.source.info.model_type,
                "is_generation": True,
                "has_image_understanding": self._served.takes_images,
                "weight_version": self._engine.version,
            }
        )

    async def _abort(self, request: web.Request) -> web.Response:
        fields = Fields(await read_json(request))
        aborts_all, name = fields.get("abort_all", bool), fields.get("rid", str)
        if not (aborts_all or name):
            raise Refusal("give the request's rid, or abort_all")
        await self._engine.abort(None if aborts_all else name)
        return web.Response()

    async def _pause(self, request: web.Request) -> web.Response:
        fields = Fields(await read_json(request))
        if (mode := fields.get("mode", str, "abort")) not in _PAUSES:
            fields.refuse("mode", f"one of {', '.join(_PAUSES)}")
        await self._engine.pause(mode)
        return web.json_response({"message": "Paused.", "status": "ok"})

    async def _continue(self, request: web.Request) -> web.Response:
        await self._engine.resume()
        return web.json_response({"message": "Continued.", "status": "ok"})

    async def _flush(self, request: web.Request) -> web.Response:
        if not await self._engine.flush():
            raise Refusal("the cache cannot be flushed while requests are running")
        return web.Response(text="The cache is empty.\n")
