"""The routes by which the SDK lists, downloads and deletes what has been saved."""

import asyncio
import hmac
import secrets
import time
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from inphase.serving.requests import Fields, Refusal
from inphase.serving.tinker.routes import PREFIX
from inphase.serving.tinker.sessions import Sessions
from inphase.serving.tinker.store import EXTERNAL, Place, checked_name
from inphase.serving.web import SIGNED_PATHS, read_json

_SECONDS_OF_A_LINK = 3600
_USUAL_PAGE = 100


class CheckpointRoutes:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._store = sessions.store
        self._secret = secrets.token_bytes(32)

    def routes(self) -> list[web.RouteDef]:
        run = f"{PREFIX}/training_runs/{{run}}"
        checkpoint = f"{run}/checkpoints/{{kind}}/{{name}}"
        return [
            web.post(f"{PREFIX}/weights_info", self._weights_info),
            web.get(f"{PREFIX}/training_runs", self._runs),
            web.get(f"{PREFIX}/checkpoints", self._all_checkpoints),
            web.get(run, self._run),
            web.get(f"{run}/checkpoints", self._checkpoints),
            web.delete(checkpoint, self._delete),
            web.put(f"{checkpoint}/ttl", self._keep),
            web.get(f"{checkpoint}/external_weights_urls", self._links),
            web.get(f"{SIGNED_PATHS}{{run}}/{{name}}/{{file}}", self._download),
        ]

    async def _weights_info(self, request: web.Request) -> web.Response:
        place = Place.parse(Fields(await read_json(request)).get("tinker_path", str, ""))
        self._store.existing(place)
        run = self._store.run(place.run)
        parts = {name: getattr(run, name) for name in ("train_attn", "train_mlp", "train_unembed")}
        lora = {"is_lora": run.rank > 0, "lora_rank": run.rank or None}
        return web.json_response({"base_model": run.base_model, **lora, **parts})

    async def _runs(self, request: web.Request) -> web.Response:
        ids, cursor = _page(self._store.run_ids(), request)
        runs = await asyncio.to_thread(lambda: [*map(self._described, ids)])
        return web.json_response({"training_runs": runs, "cursor": cursor})

    async def _run(self, request: web.Request) -> web.Response:
        return web.json_response(self._described(request.match_info["run"]))

    async def _checkpoints(self, request: web.Request) -> web.Response:
        run = self._store.run(request.match_info["run"])
        return web.json_response({"checkpoints": self._store.checkpoints(run)})

    async def _all_checkpoints(self, request: web.Request) -> web.Response:
        def listed() -> list[dict[str, Any]]:
            runs = map(self._store.run, self._store.run_ids())
            return [each for run in runs for each in reversed(self._store.checkpoints(run))]

        checkpoints, cursor = _page(await asyncio.to_thread(listed), request)
        return web.json_response({"checkpoints": checkpoints, "cursor": cursor})

    async def _delete(self, request: web.Request) -> web.Response:
        place = Place(**request.match_info)
        await self._sessions.snapshots.drop(place)
        await asyncio.to_thread(self._store.delete, place)
        return web.json_response({})

    async def _keep(self, request: web.Request) -> web.Response:
        """Nothing expires, so there is no time to live to change."""
        self._store.existing(Place(**request.match_info))
        return web.json_response({})

    async def _links(self, request: web.Request) -> web.Response:
        place = Place(**request.match_info)
        if place.kind != EXTERNAL:
            raise Refusal(f"{place} is not from save_weights_external")
        expires, urls = int(time.time()) + _SECONDS_OF_A_LINK, {}
        for file in self._store.existing(place).iterdir():
            path = f"{SIGNED_PATHS}{place.run}/{place.name}/{file.name}"
            query = {"expires": str(expires), "signature": self._signature(path, str(expires))}
            urls[file.name] = str(request.url.with_path(path).with_query(query))
        when = datetime.fromtimestamp(expires, UTC).isoformat()
        return web.json_response({"urls": urls, "expires": when})

    async def _download(self, request: web.Request) -> web.StreamResponse:
        """A download sends no API key, so the link itself is the permission."""
        expires, given = (request.query.get(name, "") for name in ("expires", "signature"))
        expected = self._signature(request.path, expires).encode()
        if not hmac.compare_digest(given.encode(errors="replace"), expected) or (
            int(expires) < time.time()
        ):
            raise Refusal("the link is wrong, or has expired", 403)
        parts = request.match_info
        folder = self._store.existing(Place(parts["run"], EXTERNAL, parts["name"]))
        return web.FileResponse(folder / checked_name(parts["file"], "a file's name"))

    def _signature(self, path: str, expires: str) -> str:
        signed = f"{expires} {path}".encode(errors="replace")
        return hmac.new(self._secret, signed, "sha256").hexdigest()

    def _described(self, id: str) -> dict[str, Any]:
        run = self._store.run(id)
        latest = {each["checkpoint_type"]: each for each in self._store.checkpoints(run)}
        return {
            "training_run_id": id,
            "base_model": run.base_model,
            "model_owner": "inphase",
            "is_lora": run.rank > 0,
            "lora_rank": run.rank or None,
            "last_request_time": self._store.last_change(id).isoformat(),
            "last_checkpoint": latest.get("training"),
            "last_sampler_checkpoint": latest.get("sampler"),
            "user_metadata": {key: str(x) for key, x in (run.user_metadata or {}).items()} or None,
        }


def _page(items: list[Any], request: web.Request) -> tuple[list[Any], dict[str, int]]:
    texts = request.query.get("offset", "0"), request.query.get("limit", str(_USUAL_PAGE))
    if not all(text.isdecimal() and len(text) < 10 for text in texts):
        raise Refusal("offset and limit must be whole numbers")
    offset, limit = map(int, texts)
    cursor = {"offset": offset, "limit": limit, "total_count": len(items)}
    return items[offset : offset + limit], cursor
