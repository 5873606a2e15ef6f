"""Adds Tinker's routes to a server."""

from aiohttp import web

from inphase import _engine
from inphase.config.serve_options import ServeOptions
from inphase.data.encoder import Encoder
from inphase.runtime.messages import brief
from inphase.serving.engine import Engine
from inphase.serving.requests import Refusal, Served
from inphase.serving.tinker.checkpoint_routes import CheckpointRoutes
from inphase.serving.tinker.learners import Adapters, WholeModels
from inphase.serving.tinker.routes import PREFIX, TinkerRoutes
from inphase.serving.tinker.sessions import Sessions
from inphase.serving.tinker.store import Store


async def _refuse_route(request: web.Request) -> web.Response:
    raise Refusal(f"this server does not have {brief(request.path)} of Tinker's API", 404)


def add_tinker(
    options: ServeOptions,
    store: Store,
    app: web.Application,
    engine: Engine,
    model: _engine.Model,
    served: Served,
    encoder: Encoder,
) -> None:
    kind = WholeModels if options.all_weights else Adapters
    sessions = Sessions(kind(engine, model, served, options), store)
    routes = TinkerRoutes(sessions, served, encoder)
    app.add_routes([*routes.routes(), *CheckpointRoutes(sessions).routes()])
    app.router.add_route("*", PREFIX + "/{path:.*}", _refuse_route)
    app.cleanup_ctx.append(routes.chores)
