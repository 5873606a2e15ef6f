"""The client of one engine, and the weights that it pushes there."""

import asyncio
import json
import math
import secrets
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from inphase import _engine
from inphase._engine import InputError
from inphase.distributed.weight_link import Invitation, WeightLink
from inphase.runtime import background
from inphase.runtime.http_client import BadStatus, request_json
from inphase.runtime.messages import brief

# SGLang has spelt these counts in three ways.
_DRAFT_COUNTS = (
    ("spec_draft_token_num", "spec_accept_token_num"),
    ("spec_proposed_drafts", "spec_accepted_drafts"),
    ("spec_num_proposed_drafts", "spec_num_correct_drafts"),
)


class Weights:
    """One version of the trainer's weights, for as long as engines may need it."""

    def __init__(self, version: int, snapshot: _engine.WeightSnapshot, run: Path) -> None:
        self.version = version
        self.tensors = snapshot.tensors
        self._snapshot = snapshot
        self._root = folder_of_versions(run)
        self._written: asyncio.Future[Path] | None = None

    async def folder(self) -> Path:
        """Written once, however many engines ask."""
        self._written = self._written or asyncio.ensure_future(background.in_thread(self._write))
        return await asyncio.shield(self._written)

    def _write(self) -> Path:
        folder = self._root / str(self.version)
        self._root.mkdir(parents=True, exist_ok=True)
        for other in self._root.iterdir():
            # An engine may still be reading the version before.
            if other.name.isdecimal() and not 0 <= self.version - int(other.name) <= 1:
                shutil.rmtree(other, ignore_errors=True)
        self._snapshot.export(str(folder))
        return folder


def folder_of_versions(run: Path) -> Path:
    return run.absolute() / "engines" / "weights"


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        self.version: int | None = None
        self.model_info: dict[str, Any] = {}
        self._pushes_begun = 0
        self._url = url.rstrip("/").removesuffix("/generate")
        self._key = key
        self._link: WeightLink | None = None
        # Makes weight versions unique across trainers, and across restarts of this one.
        self._stamp = secrets.token_hex(4)

    @property
    def is_ours(self) -> bool:
        return self.model_info.get("engine") == "inphase"

    async def greet(self) -> None:
        info = await self._get("/model_info")
        self.model_info = info if isinstance(info, dict) else {}

    async def server_info(self) -> dict[str, Any]:
        """SGLang's command line. Another server may lack the route."""
        try:
            info = await self._get("/server_info")
        except BadStatus:
            return {}
        return info if isinstance(info, dict) else {}

    async def probe(self, seconds: float) -> None:
        """Raises TimeoutError or InputError if the engine is dead.

        Each of SGLang's health routes generates a token, and so fails while it loads weights. For
        that time the push's own limit holds instead.
        """
        is_loading, pushes = self.version is None, self._pushes_begun
        if is_loading and not self.is_ours:
            return
        try:
            async with asyncio.timeout(seconds):
                await self._get("/health" if is_loading else "/health_generate")
        except (TimeoutError, BadStatus):
            if pushes == self._pushes_begun:
                raise

    async def push(self, weights: Weights, by_disk: bool) -> None:
        self.version = None
        self._pushes_begun += 1
        label = {"weight_version": f"{weights.version}-{self._stamp}", "flush_cache": True}
        if by_disk or not self.is_ours:
            path = {"model_path": str(await weights.folder())}
            await self._succeed("/update_weights_from_disk", label | path)
        else:
            await self._broadcast(weights, label)
        self.version = weights.version

    async def generate(self, prompt: list[int], parameters: dict[str, Any]) -> _engine.Reply | None:
        """None if someone aborted it."""
        payload = {"input_ids": prompt, "sampling_params": parameters, "return_logprob": True}
        answer = await self._post("/generate", payload)
        try:
            info = answer["meta_info"]
            if (finish := info["finish_reason"]["type"]) == "abort":
                return None
            logprobs, tokens, *_ = zip(*info["output_token_logprobs"], strict=True)
            counts = next(([info[a], info[b]] for a, b in _DRAFT_COUNTS if a in info), [0, 0])
            reply = _engine.Reply(tokens, logprobs, finish == "length", *counts)
            is_whole = all(map(math.isfinite, logprobs))
        except (KeyError, TypeError, ValueError):
            is_whole = False
        if not is_whole or len(tokens) > parameters["max_new_tokens"]:
            raise InputError(f"it did not answer with ids and log-probabilities: {brief(answer)}")
        if (label := info.get("weight_version")) != f"{self.version}-{self._stamp}":
            raise InputError(f"it sampled with the weights {brief(label)}, which are not ours")
        return reply

    async def _broadcast(self, weights: Weights, label: dict[str, Any]) -> None:
        if self._link is None:
            host = urlsplit(self._url).hostname or ""
            invitation = await background.in_thread(lambda: Invitation(host))
            group = {"master_address": invitation.host, "master_port": invitation.port}
            self._link, _ = await asyncio.gather(
                background.in_thread(invitation.accept),
                self._succeed("/init_weights_update_group", group | {"backend": "gloo"}),
            )
        link, tensors = self._link, weights.tensors
        listing = {
            "names": list(tensors),
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        await asyncio.gather(
            background.in_thread(lambda: link.broadcast(tensors.values())),
            self._succeed("/update_weights_from_distributed", listing | label),
        )

    async def _succeed(self, path: str, payload: dict[str, Any]) -> None:
        answer = await self._post(path, payload)
        if not isinstance(answer, dict) or not answer.get("success"):
            raise BadStatus(400, json.dumps(answer))  # as SGLang itself reports a failure

    async def _get(self, path: str) -> Any:
        return await request_json("GET", self._url + path, None, self._key)

    async def _post(self, path: str, payload: dict[str, Any]) -> Any:
        return await request_json("POST", self._url + path, payload, self._key)
