"""OpenEnv's servers. A row is a seed to reset one with, and the model's replies are its actions."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import cache
from typing import Any

from inphase.libraries.task_name import TaskName, imported, own_entry
from inphase.runtime import background
from inphase.runtime.http_client import BadStatus, check_url, post_json, request_json
from inphase.runtime.messages import first_line
from inphase.sample import Sample

NAME = "openenv"
_USUAL_SESSIONS = 64
_SECONDS_FOR_SCHEMA = 30
_SECONDS_BETWEEN_KNOCKS = 0.2
_SECONDS_FOR_A_STEP = 10**6  # --episode-timeout is the limit
_LIMITS = ("turn_limit", "context_length_exceeded")

Json = dict[str, Any]


def rows(task: TaskName, held_out: bool) -> Iterator[Json]:
    _server.cache_clear()  # another may have taken its place since an earlier job
    _server(task.text)
    first = task.seed(held_out)
    for seed in range(first, first + task.size(held_out)):
        yield {"prompt": f"seed {seed}", "metadata": {NAME: {"task": task.text, "seed": seed}}}


async def play(sample: Sample, url: str) -> float:
    own = own_entry(sample.metadata, NAME)
    return await _server(own["task"]).play(own["seed"], url)


class _Server:
    def __init__(self, task: TaskName) -> None:
        check_url(task.name, "--data openenv:URL")
        self._task = task
        self._client = imported("openenv.core.generic_client", NAME).GenericEnvClient
        self._sessions = asyncio.Semaphore(task.integer("sessions", _USUAL_SESSIONS, 1, 2**16))
        try:
            asking = request_json("GET", f"{task.name.rstrip('/')}/schema", None)
            schema = background.start(asking).result(_SECONDS_FOR_SCHEMA)["action"]
            fields = {k: v for k, v in schema["properties"].items() if k != "metadata"}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise task.error(
                f"cannot read an OpenEnv server's /schema ({first_line(error)})"
            ) from None
        self._schema = schema | {"properties": fields}
        self._has_tools = "tool_name" in fields and "arguments" in fields
        is_text = [own.get("type") == "string" and "enum" not in own for own in fields.values()]
        self._text_field = next(iter(fields)) if is_text == [True] else None

    async def play(self, seed: int, url: str) -> float:
        """The sum of the steps' rewards, also of an episode that a limit cuts off."""
        async with self._sessions, AsyncExitStack() as held:
            client, result = await self._begin(seed, held)
            request = await self._first_request(client, result.observation)
            total = 0.0
            while not result.done and (message := await _reply(url, request)):
                request["messages"].append(message)
                if not (actions := self._actions(message)):
                    break
                for action, sender in actions:
                    result = await client.step(action)
                    total += float(result.reward or 0)
                    request["messages"].append(sender | {"content": _as_text(result.observation)})
                    if result.done:
                        break
            return total

    async def _begin(self, seed: int, held: AsyncExitStack) -> tuple[Any, Any]:
        """Waits for a server that is full. One closes a connection that it has no room for."""
        closed = imported("websockets.exceptions", NAME).ConnectionClosedOK
        settings = self._task.without("size", "seed", "sessions", "instruction")
        while True:
            client = self._client(self._task.name, message_timeout_s=_SECONDS_FOR_A_STEP)
            held.push_async_callback(client.__aexit__, None, None, None)
            try:
                await client.connect()
                return client, await client.reset(seed=seed, **settings)
            except (RuntimeError, closed) as error:
                if not isinstance(error, closed) and "CAPACITY_REACHED" not in str(error):
                    raise
            await held.aclose()
            await asyncio.sleep(_SECONDS_BETWEEN_KNOCKS)

    async def _first_request(self, client: Any, observation: Json) -> Json:
        request: Json = {}
        texts = [self._task.settings.get("instruction"), _as_text(observation)]
        if self._has_tools:
            listed = (await client.step({"type": "list_tools"})).observation["tools"]
            request["tools"] = list(map(_as_function, listed))
        elif self._text_field is None:
            request["response_format"] = {
                "type": "json_schema",
                "json_schema": {"schema": self._schema},
            }
            texts.append(
                f"Reply with one action, as JSON of this schema: {json.dumps(self._schema)}"
            )
        content = "\n\n".join(str(text) for text in texts if text)
        return request | {"messages": [{"role": "user", "content": content}]}

    def _actions(self, message: Json) -> list[tuple[Json, Json]]:
        """Each with the head of the message that answers it. None ends the episode."""
        if self._has_tools:
            return [
                (_as_action(call["function"]), {"role": "tool", "tool_call_id": call["id"]})
                for call in message.get("tool_calls", [])
            ]
        if self._text_field is not None:
            return [({self._text_field: message["content"]}, {"role": "user"})]
        try:
            return [(json.loads(message["content"]), {"role": "user"})]
        except ValueError:  # the reply ran into its token limit
            return []


@cache
def _server(text: str) -> _Server:
    return _Server(TaskName.parse(text))


async def _reply(url: str, request: Json) -> Json | None:
    """None at a limit of the episode."""
    try:
        message: Json = (await post_json(f"{url}/chat/completions", request))["choices"][0][
            "message"
        ]
    except BadStatus as error:
        if any(code in str(error) for code in _LIMITS):
            return None
        raise
    return message


def _as_function(tool: Json) -> Json:
    own = {"name": tool["name"], "description": tool["description"]}
    return {"type": "function", "function": own | {"parameters": tool["input_schema"]}}


def _as_action(function: Json) -> Json:
    arguments = json.loads(function["arguments"])
    return {"type": "call_tool", "tool_name": function["name"], "arguments": arguments}


def _as_text(observation: Json) -> str:
    """Its one text, if that is all that it has, and else JSON. Its metadata is left out."""
    shown = {k: v for k, v in observation.items() if k != "metadata" and v not in (None, "")}
    values = list(shown.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(shown, ensure_ascii=False) if shown else ""
