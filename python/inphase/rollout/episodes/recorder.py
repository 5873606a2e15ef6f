"""An OpenAI-style URL for each episode, on this machine only."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from inphase.rollout.episodes.transcript import Transcript
from inphase.serving.openai_api import ChatCompletion, model_list
from inphase.serving.requests import Refusal, Sampler, Served
from inphase.serving.web import listen, make_app, read_json, respond


@dataclass
class _RecordedTurn:
    """It is in the transcript before the agent can see its end."""

    transcript: Transcript
    chat: ChatCompletion
    streams: bool

    async def whole(self, sampler: Sampler) -> dict[str, Any]:
        answer = await self.chat.whole(sampler)
        self.transcript.end_turn(self.chat)
        return answer

    async def events(self, sampler: Sampler) -> AsyncGenerator[dict[str, Any], None]:
        async with aclosing(self.chat.events(sampler)) as stream:
            events = [event async for event in stream]
        self.transcript.end_turn(self.chat)
        for event in events:
            yield event


class Recorder:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._transcripts: dict[str, Transcript] = {}
        app = make_app()
        app.router.add_post("/{episode}/v1/chat/completions", self._chat)
        app.router.add_get("/{episode}/v1/models", self._models)
        self._listening = asyncio.ensure_future(listen(app, "127.0.0.1", 0))

    @asynccontextmanager
    async def recording(self, transcript: Transcript) -> AsyncIterator[str]:
        """The URL cannot be guessed, and so is its own key."""
        _, port = await asyncio.shield(self._listening)
        name = secrets.token_urlsafe(18)
        self._transcripts[name] = transcript
        try:
            yield f"http://127.0.0.1:{port}/{name}/v1"
        finally:
            del self._transcripts[name]

    async def close(self) -> None:
        runner, _ = await self._listening
        await runner.cleanup()

    def _transcript(self, request: web.Request) -> Transcript:
        if (transcript := self._transcripts.get(request.match_info["episode"])) is None:
            raise Refusal("this episode has ended, or never was", 404)
        return transcript

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        transcript = self._transcript(request)
        chat = transcript.begin_turn(await read_json(request))
        turn = _RecordedTurn(transcript, chat, chat.streams)
        return await respond(request, turn, transcript.episode.sampler)

    async def _models(self, request: web.Request) -> web.Response:
        self._transcript(request)
        return web.json_response(model_list("policy", self._served))
