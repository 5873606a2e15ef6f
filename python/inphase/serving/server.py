"""`inphase serve`."""

import asyncio
import gc
import os
import signal
from collections.abc import Mapping
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.schema import with_defaults
from inphase.config.serve_options import KEY_VARIABLE, USUAL_CONTEXT, ServeOptions
from inphase.config.text_options import TextOptions
from inphase.data.encoder import Encoder
from inphase.hf.sampling import engine_settings
from inphase.hf.source import ModelSource
from inphase.runtime.messages import say
from inphase.serving.access import guard, is_loopback
from inphase.serving.engine import Engine
from inphase.serving.requests import Served
from inphase.serving.routes import Routes
from inphase.serving.web import listen, make_app
from inphase.serving.weight_routes import WeightRoutes


def serve(given: Mapping[str, Any]) -> None:
    options = with_defaults(ServeOptions, given)
    key = options.api_key or os.environ.get(KEY_VARIABLE) or None
    if key is None and not is_loopback(options.host):
        raise InputError(f"--host {options.host} needs an API key: set {KEY_VARIABLE} or --api-key")
    source = ModelSource(options.model, options.random_weights)
    served = Served(source, options.max_length or min(source.info.max_positions, USUAL_CONTEXT))
    chat = {name: getattr(options, name) for name in ("chat_template", "chat_template_kwargs")}
    encoder = Encoder(source, with_defaults(TextOptions, chat))
    asyncio.run(_run(options, key, served, encoder, source.load(options)))


async def _run(
    options: ServeOptions, key: str | None, served: Served, encoder: Encoder, model: _engine.Model
) -> None:
    settings = _engine.SamplingOptions(**engine_settings(options))
    service = _engine.Service(model, served.context, settings)
    seats = service.seats
    engine = Engine(service, options.max_requests)
    try:
        app = make_app()
        app.middlewares.append(guard(key))
        app.add_routes(Routes(engine, served, encoder, options.model).routes())
        app.add_routes(WeightRoutes(engine, model, served.source).routes())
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
