"""What the server and the episodes' recorder share of HTTP: bodies, errors and event streams."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any, Protocol, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from inphase._engine import InputError
from inphase.runtime.limits import TOO_DEEP, is_too_deep
from inphase.serving.requests import Refusal, Sampler

MAX_BODY_BYTES = 16 << 20
SIGNED_PATHS = "/download/"  # their handler checks a signature, in place of the API key
_QUICK_BODY_BYTES = 1 << 15
T = TypeVar("T")
# A small file may hold many pixels, and a short schema may take long to compile.
_MAY_BE_SLOW = re.compile(rb"image|json|regex|choice")


class Exchange(Protocol):
    streams: bool

    async def whole(self, sampler: Sampler) -> dict[str, Any]: ...
    def events(self, sampler: Sampler) -> AsyncGenerator[dict[str, Any], None]: ...


def make_app() -> web.Application:
    return web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)


async def listen(app: web.Application, host: str, port: int) -> tuple[web.AppRunner, int]:
    """A client that hangs up cancels its handler, which frees what it held."""
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=1024).start()
    except OSError as error:
        await runner.cleanup()
        raise InputError(f"cannot listen at {host}, port {port}: {error.strerror}") from None
    return runner, runner.addresses[0][1]


async def read_json(request: web.Request) -> Any:
    return await read_as(request, lambda value: value)


async def read_body(request: web.Request) -> bytes:
    too_long = Refusal(f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB", 413)
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_long
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_long from None
    except web.RequestPayloadError as error:
        raise Refusal(f"the body is not JSON: {error}") from None


async def read_as(request: web.Request, make: Callable[[Any], T]) -> T:
    """What `make` makes of the body's JSON. A large one gets a thread, to hold up no other."""
    body = await read_body(request)
    if len(body) <= _QUICK_BODY_BYTES and not _MAY_BE_SLOW.search(body):
        return make(_parsed(body))
    return await asyncio.to_thread(lambda: make(_parsed(body)))


def _parsed(body: bytes) -> Any:
    try:
        value = json.loads(body or b"{}")
    except RecursionError:
        raise Refusal(f"the body is {TOO_DEEP}") from None
    except ValueError as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    if is_too_deep(value):
        raise Refusal(f"the body is {TOO_DEEP}")
    return value


async def respond(request: web.Request, exchange: Exchange, sampler: Sampler) -> web.StreamResponse:
    if not exchange.streams:
        return web.json_response(await exchange.whole(sampler))
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)

    async def send(data: str) -> None:
        await response.write(f"data: {data}\n\n".encode())

    async with aclosing(exchange.events(sampler)) as events:
        first = await anext(events)  # until then, a refusal can still have its status
        with suppress(ConnectionError):
            await response.prepare(request)
            await send(json.dumps(first))
            try:
                async for event in events:
                    await send(json.dumps(event))
            except InputError as error:
                await send(json.dumps(_described(error)))
            await send("[DONE]")
    return response


def _described(error: InputError) -> dict[str, Any]:
    is_ours = getattr(error, "status", 400) >= 500
    kind = "server_error" if is_ours else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "code": getattr(error, "code", None)}}


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except InputError as error:
        return web.json_response(_described(error), status=getattr(error, "status", 400))
