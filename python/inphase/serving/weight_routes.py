"""The routes by which a trainer gives the server new weights."""

import math
from collections.abc import Awaitable, Callable
from pathlib import Path

import torch
from aiohttp import web

from inphase import _engine
from inphase._engine import InputError
from inphase.distributed.weight_link import DTYPES, WeightLink
from inphase.files import read_json_object
from inphase.hf.source import ModelSource
from inphase.runtime import background
from inphase.runtime.messages import brief, first_line
from inphase.serving.engine import Engine
from inphase.serving.requests import Fields, Refusal
from inphase.serving.web import read_json

# These say how the weights are stored, or who stored them.
_INCIDENTAL = {"dtype", "torch_dtype", "quantization_config", "expert_dtype", "use_cache"}
_INCIDENTAL |= {"transformers_version", "_name_or_path"}


class WeightRoutes:
    def __init__(self, engine: Engine, model: _engine.Model, source: ModelSource) -> None:
        self._engine = engine
        self._model = model
        self._source = source
        self._settings = _settings_of(source.folder)
        self._link: WeightLink | None = None

    def routes(self) -> list[web.RouteDef]:
        actions = {
            "/update_weights_from_disk": self._from_disk,
            "/init_weights_update_group": self._join,
            "/update_weights_from_distributed": self._from_link,
            "/destroy_weights_update_group": self._leave,
        }
        return [web.post(path, _reporting(action)) for path, action in actions.items()]

    async def _from_disk(self, fields: Fields, request: web.Request) -> int:
        folder = Path(fields.get("model_path", str, "").replace("\0", ""))
        if not fields.values.get("model_path") or not (folder / "config.json").is_file():
            fields.refuse("model_path", "a model's folder on the server's file system")
        theirs = _settings_of(folder)
        for name, value in self._settings.items():
            if theirs.get(name, value) != value:
                raise Refusal(f"its {name} is {brief(theirs[name])}, but here it is {brief(value)}")
        return await self._update(lambda: _engine.reload_weights(self._model, str(folder)), fields)

    async def _join(self, fields: Fields, request: web.Request) -> int:
        if fields.get("backend", str) != "gloo":
            fields.refuse("backend", '"gloo"')
        size = fields.integer("world_size", 2, low=2, high=4096)
        rank = fields.integer("rank_offset", 1, low=1, high=size - 1)
        host, port = (
            fields.get("master_address", str, ""),
            fields.integer("master_port", 0, 1, 65535),
        )
        if not (host and port):
            raise Refusal("a group needs master_address and master_port")
        own_host = request.get_extra_info("sockname")[0]
        self._link = await background.in_thread(
            lambda: WeightLink.join(host, port, own_host, rank, size)
        )
        return 0

    async def _leave(self, fields: Fields, request: web.Request) -> int:
        self._link = None
        return 0

    async def _from_link(self, fields: Fields, request: web.Request) -> int:
        """All tensors arrive before any is used, so a trainer that dies leaves the old ones."""
        tensors = self._empty_tensors(fields)
        link, self._link = self._link, None  # it is lost if the transfer breaks off
        if link is None:
            raise Refusal("there is no free group; call /init_weights_update_group")
        await background.in_thread(lambda: link.broadcast(tensors.values()))
        self._link = link
        return await self._update(lambda: _engine.replace_weights(self._model, tensors), fields)

    def _empty_tensors(self, fields: Fields) -> dict[str, torch.Tensor]:
        names, dtypes, shapes = (fields.get(key, list, []) for key in ("names", "dtypes", "shapes"))
        try:
            sizes = [math.prod(torch.Size(shape)) for shape in shapes]
            if sum(map(abs, sizes)) > 2 * self._source.info.parameter_count:
                raise Refusal("the shapes are far more than the model has")
            return {
                str(name): torch.empty(shape, dtype=DTYPES[dtype])
                for name, dtype, shape in zip(names, dtypes, shapes, strict=True)
            }
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError):
            raise Refusal(
                f"each of the names needs a shape, and a dtype out of {', '.join(DTYPES)}"
            ) from None

    async def _update(self, apply: Callable[[], None], fields: Fields) -> int:
        version = fields.values.get("weight_version")
        if fields.get("abort_all_requests", bool):
            await self._engine.abort(None)
        return await self._engine.update(apply, None if version is None else str(version))


def _settings_of(folder: Path) -> dict[str, object]:
    config = read_json_object(folder / "config.json")
    nested = config.pop("text_config", None)
    config |= nested if isinstance(nested, dict) else {}
    return {k: v for k, v in config.items() if k not in _INCIDENTAL and k != "vision_config"}


def _reporting(
    action: Callable[[Fields, web.Request], Awaitable[int]],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        try:
            waiting = await action(Fields(await read_json(request)), request)
        except (InputError, OSError, RuntimeError) as error:  # c10d raises RuntimeError
            message = str(error) if isinstance(error, InputError) else first_line(error)
            return web.json_response({"success": False, "message": message}, status=400)
        return web.json_response({"success": True, "message": "", "num_paused_requests": waiting})

    return handle
