"""Tasks from other libraries, which `--data LIBRARY:NAME?KEY=VALUE` names.

A library gives the rows, and the reward or the agent that goes with them. Each row's metadata says
which task it is, so that those need no state of the run.
"""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from inphase.libraries import openenv, reasoning_gym, verifiers
from inphase.libraries.task_name import TaskName
from inphase.sample import Sample

AGENTS: dict[str, Callable[[Sample, str], Awaitable[float]]] = {
    openenv.NAME: openenv.play,
    verifiers.NAME: verifiers.play,
}
_ROWS: dict[str, Callable[[TaskName, bool], Iterator[dict[str, Any]]]] = {
    each.NAME: each.rows for each in (reasoning_gym, verifiers, openenv)
}


def task_name(data: object) -> TaskName | None:
    """None if `data` names no library's task."""
    is_task = isinstance(data, str) and ":" in data and data.partition(":")[0] in _ROWS
    return TaskName.parse(str(data)) if is_task else None


def rows_of(task: TaskName, held_out: bool) -> Iterator[dict[str, Any]]:
    return _ROWS[task.library](task, held_out)


def reward_of(data: object) -> str | None:
    """The `--reward` that these rows bring with them."""
    return reasoning_gym.NAME if str(data).startswith(f"{reasoning_gym.NAME}:") else None


def agent_of(data: object) -> str | None:
    """The `--agent` that these rows bring with them."""
    return next((name for name in AGENTS if str(data).startswith(f"{name}:")), None)
