"""verifiers' environments. The library plays each episode, and our URL stands in for its model."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import cache
from itertools import islice
from statistics import fmean
from typing import Any

from inphase._engine import InputError
from inphase.libraries.task_name import MOST_ROWS, TaskName, imported, own_entry
from inphase.runtime.messages import first_line
from inphase.sample import Sample

NAME = "verifiers"
_USUAL_SESSIONS = 64  # each is a process, or a container


def rows(task: TaskName, held_out: bool) -> Iterator[dict[str, Any]]:
    environment = _environment(task.text)
    for index, each in enumerate(environment.first_tasks(held_out)):
        data = each.data
        yield {
            "prompt": data.prompt_text or data.description or data.name or f"task {index}",
            "metadata": {NAME: {"task": task.text, "index": index, "key": each.key}},
        }


async def play(sample: Sample, url: str) -> float:
    own = own_entry(sample.metadata, NAME)
    return await _environment(own["task"]).play(own["index"], url)


class _Environment:
    def __init__(self, task: TaskName) -> None:
        self._task = task
        self._vf = imported("verifiers.v1", NAME)
        self._loaders = imported("verifiers.v1.utils.loaders", NAME)
        self._sessions = asyncio.Semaphore(task.integer("sessions", _USUAL_SESSIONS, 1, 2**16))
        try:
            self._env = self._loaders.load_environment(self._config())
        except InputError:
            raise
        except Exception as error:  # the environment's own code may raise anything
            raise task.error(" ".join(str(error).split())[:400]) from None
        self._tasks: list[Any] = []
        self._players = 0
        self._turn = asyncio.Lock()

    def first_tasks(self, held_out: bool) -> list[Any]:
        taskset = self._env.taskset
        has_limit = "size" in self._task.settings or not taskset.bounded
        size = self._task.size(held_out) if has_limit else MOST_ROWS
        try:
            tasks = list(islice(taskset, size))
        except Exception as error:
            raise self._task.error(f"cannot load its tasks: {first_line(error)}") from None
        self._tasks += tasks[len(self._tasks) :]
        return self._tasks[:size]

    async def play(self, index: int, url: str) -> float:
        client = self._vf.EvalClientConfig(base_url=url, api_key_var="INPHASE_NO_KEY_NEEDED")
        context = self._vf.ModelContext("policy", client)
        async with self._serving(), self._sessions:
            episode = await self._env.run_episode(self._tasks[index], context)
        if not self._env.complete(episode):
            errors = [*episode.errors, *(x for trace in episode.traces for x in trace.errors)]
            raise InputError(errors[0].message.strip()[-300:] if errors else "the episode failed")
        return fmean(trace.reward for trace in episode.by_agent[self._role])

    def _config(self) -> Any:
        """Unless it is told to, it rents no sandbox, and runs no model's code on this machine."""
        given = _nested(self._task.without("size", "sessions"))
        given["taskset"] = given.get("taskset", {}) | {"id": self._task.name}
        config = self._loaders.resolve_env_config(given)
        roles = {name: x for name, x in config if isinstance(x, self._vf.AgentConfig)}
        ours = [name for name, role in roles.items() if role.client is None]
        if len(ours) != 1:
            raise self._task.error(
                f"just one of its agents ({', '.join(roles)}) can be the model that trains; "
                "give each other its own ROLE.client.base_url and ROLE.model"
            )
        (self._role,) = ours
        has_own_harness = self._loaders.default_harness_id(self._task.name) != "bash"
        for name, role in roles.items():
            settings = given.setdefault(name, {})
            if role.harness is None and not has_own_harness:
                settings["harness"] = {"id": "null"}  # a chat with the task's tools, and no shell
            if "runtime" not in settings and role.runtime.type == "prime":
                harness = role.harness.id if role.harness else self._task.name
                is_chat = role.harness is None and not has_own_harness
                if not is_chat and self._loaders.harness_class(harness).EXECUTES_CODE:
                    raise self._task.error(
                        f"its harness runs the model's code; say where, "
                        f"as in {name}.runtime.type=docker"
                    )
                settings["runtime"] = {"type": "subprocess"}
        return self._loaders.resolve_env_config(given)

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        """Its servers keep a client for each episode's URL, so they last only while episodes do."""
        async with self._turn:
            if self._players == 0:
                is_up, self._is_over = asyncio.Event(), asyncio.Event()
                self._server = asyncio.ensure_future(self._serve(is_up, self._is_over))
                self._server.add_done_callback(lambda _: is_up.set())
                await is_up.wait()
                if self._server.done():
                    self._server.result()
            self._players += 1
        try:
            yield
        finally:
            async with self._turn:
                self._players -= 1
                if self._players == 0:
                    self._is_over.set()
                    await asyncio.shield(self._server)

    async def _serve(self, is_up: asyncio.Event, is_over: asyncio.Event) -> None:
        async with self._env.serving():  # which the task that entered it must leave
            is_up.set()
            await is_over.wait()


@cache
def _environment(text: str) -> _Environment:
    return _Environment(TaskName.parse(text))


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """`agent.max_turns` is `max_turns` within `agent`."""
    root: dict[str, Any] = {}
    for path, value in settings.items():
        *parents, last = path.split(".")
        place = root
        for key in parents:
            place = place.setdefault(key, {})
        place[last] = "null" if value is None and last == "id" else value  # a harness's name
    return root
