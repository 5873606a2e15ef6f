"""`inphase serve`."""

import asyncio
import gc
import hmac
import ipaddress
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from inphase import _engine
from inphase._engine import InputError
from inphase.config.schema import with_defaults
from inphase.config.serve_options import KEY_VARIABLE, USUAL_CONTEXT, ServeOptions
from inphase.config.text_options import TextOptions
from inphase.data.encoder import Encoder
from inphase.hf.sampling import engine_settings
from inphase.hf.source import ModelSource
from inphase.runtime.messages import say
from inphase.serving.engine import Engine
from inphase.serving.requests import Refusal, Served, WholeWeights
from inphase.serving.routes import Routes
from inphase.serving.web import SIGNED_PATHS, listen, make_app
from inphase.serving.weight_routes import WeightRoutes

AddRoutes = Callable[[web.Application, Engine, _engine.Model, Served, Encoder], None]

# Of a GPU's free memory. Training takes the rest.
_CACHE_SHARE_BESIDE_ADAPTERS = 0.35
_CACHE_SHARE_BESIDE_ALL_WEIGHTS = 0.1
_OF_CHATS = ("chat_template", "chat_template_kwargs", "max_image_pixels", "min_image_pixels")


def serve(options: ServeOptions) -> None:
    key = options.api_key or os.environ.get(KEY_VARIABLE) or None
    if key is None and not _is_loopback(options.host):
        raise InputError(f"--host {options.host} needs an API key: set {KEY_VARIABLE} or --api-key")
    if options.tinker and key is not None and not key.startswith("tml-"):
        raise InputError("Tinker's SDK only sends an API key that begins with tml-")
    source = ModelSource(options.model, options.random_weights)
    context = options.max_length or min(source.info.max_positions, USUAL_CONTEXT)
    why_no_images = "" if options.images else "the server was started with --no-images"
    chat = {name: getattr(options, name) for name in _OF_CHATS}
    encoder = Encoder(source, with_defaults(TextOptions, chat))
    ending = encoder.turn_ending()
    served = Served(
        source, context, why_no_images, turn_endings=() if ending is None else (ending,)
    )
    with ExitStack() as held:
        add_routes = _tinker(options, held) if options.tinker else _add_weight_routes
        model, served = _load(options, served)
        asyncio.run(_run(options, key, served, encoder, model, add_routes))


def _tinker(options: ServeOptions, held: ExitStack) -> AddRoutes:
    try:
        from inphase.serving.tinker.app import add_tinker
        from inphase.serving.tinker.store import Store
    except ModuleNotFoundError as error:
        raise InputError(f"--tinker needs {error.name}: pip install 'inphase[tinker]'") from None
    return partial(add_tinker, options, held.enter_context(Store.claimed(Path(options.out or ""))))


def _add_weight_routes(
    app: web.Application, engine: Engine, model: _engine.Model, served: Served, encoder: Encoder
) -> None:
    """A training server lacks these, as its clients rely on the base model."""
    app.add_routes(WeightRoutes(engine, model, served.source).routes())


def _load(options: ServeOptions, served: Served) -> tuple[_engine.Model, Served]:
    model = served.source.load(options, many_adapters=options.has_many_adapters)
    if served.takes_images:
        try:
            model.load_vision_tower()
        except InputError as error:
            raise InputError(f"{error}; to serve text alone, pass --no-images") from None
    adapters: dict[str, _engine.FixedAdapter | None] = {}
    for name, folder in (options.adapters or {}).items():
        try:
            adapters[name] = _engine.AdapterState.read(model, folder).fixed(model)
        except InputError as error:
            raise InputError(f"--adapters {name}: {error}") from None
    if adapters or options.tinker:  # then no other name may get the base model's answer
        names = options.model, options.model_name or options.model
        served = replace(served, adapters=dict.fromkeys(names) | adapters)
    if options.all_weights:
        load = partial(_engine.reload_weights, model, str(served.source.folder))
        served = replace(served, base_weights=WholeWeights(load))
    return model, served


def _with_room_to_train(options: ServeOptions) -> ServeOptions:
    if not options.tinker or options.cache_gib or options.device != "cuda":
        return options
    share = _CACHE_SHARE_BESIDE_ALL_WEIGHTS if options.all_weights else _CACHE_SHARE_BESIDE_ADAPTERS
    return replace(options, cache_gib=share * torch.cuda.mem_get_info()[0] / 2**30)


async def _run(
    options: ServeOptions,
    key: str | None,
    served: Served,
    encoder: Encoder,
    model: _engine.Model,
    add_routes: AddRoutes,
) -> None:
    settings = _engine.SamplingOptions(**engine_settings(_with_room_to_train(options)))
    service = _engine.Service(model, served.context, settings, options.max_adapters)
    seats = service.seats
    engine = Engine(service, options.max_requests)
    try:
        app = make_app()
        app.middlewares.append(_guard(key))
        app.add_routes(Routes(engine, served, encoder, options.model).routes())
        add_routes(app, engine, model, served, encoder)
        runner, port = await listen(app, options.host, options.port)
    except BaseException:
        engine.close()
        await engine.ended
        raise
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, engine.close)
    gc.freeze()  # or each full collection would go through all of torch, and stall the replies
    say(f"up to {seats} sequences at once, of up to {served.context:,} tokens")
    host = f"[{options.host}]" if ":" in options.host else options.host
    print(f"http://{host}:{port}", flush=True)
    try:
        await engine.ended
    finally:
        await runner.cleanup()


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _guard(key: str | None) -> Middleware:
    """With a key, every route but /health needs it. Without one, only local programs may call."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if key is None:
            # A web page can make its visitor's browser call a local port, also under another name.
            is_from_a_page = "Origin" in request.headers or "Sec-Fetch-Site" in request.headers
            if is_from_a_page or not _is_loopback(_host_of(request)):
                raise Refusal("without an API key, only programs on this machine are served", 403)
        elif request.path != "/health" and not request.path.startswith(SIGNED_PATHS):
            of_tinker = f"Bearer {request.headers.get('X-API-Key', '')}"
            given = request.headers.get("Authorization", of_tinker).encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {key}".encode()):
                raise Refusal("the API key is missing or wrong", 401, "invalid_api_key")
        return await handler(request)

    return check


def _host_of(request: web.Request) -> str | None:
    try:
        return request.url.host
    except ValueError:
        return None
