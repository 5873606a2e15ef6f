"""This process's place among the ranks that torchrun started."""

import atexit
import os
import pickle
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import _abort_process_group, _get_default_store
from torch.distributed.rendezvous import rendezvous

from inphase import _engine
from inphase._engine import InputError, RanksLost
from inphase.distributed import gpus, lifeline
from inphase.distributed.layouts import Layout
from inphase.runtime.messages import first_line, is_first_rank, say

T = TypeVar("T")

# The groups that do more than all-reduce, all-gather and reduce-scatter.
WITH_ALL_TO_ALL = ("cp", "ep", "sampler_ep")
OF_MUON = ("replicas", "expert_replicas")  # they have all-to-alls under that optimizer
WITH_SENDS = ("pp", "pp_back")
# Those that carry only the hosts' messages, and so need none of a GPU's memory.
OF_HOSTS = ("sampler_replicas",)

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
_LARGEST_TRIAL_BYTES = 64 * 2**20
_TIME_TO_SPEAK = timedelta(seconds=10)

# A script may train many times, so groups are kept, by name, members, device and timeout.
_groups: dict[tuple[str, tuple[int, ...], str, float], dist.ProcessGroup] = {}
_connected: set[tuple[str, bool]] = set()


def rank_count() -> int:
    return _variable("WORLD_SIZE", 1, at_least=1)


def ranks_on_this_host() -> int:
    return _variable("LOCAL_WORLD_SIZE", 1, at_least=1)


@contextmanager
def join(
    layout: Layout, device: str, timeout: float, parameters: int, with_muon: bool = False
) -> Iterator[_engine.Mesh]:
    """Meets the other ranks, which must all call this. If one fails within the block, all end.

    The model's number of `parameters` bounds the messages on which collectives are tried.
    """
    if rank_count() == 1:
        yield _engine.Mesh()
        return
    groups = process_groups(layout, device, timeout)
    names = {name: str(group.group_name) for name, group in groups.items()}
    mesh = _engine.Mesh(layout.for_engine(), dist.get_rank(), names)
    with lifeline.watching(mesh, dist.get_rank(), _first_host(mesh)):
        for name, group in sorted(groups.items()):
            trades = name in WITH_ALL_TO_ALL or (with_muon and name in OF_MUON)
            if (names[name], trades) not in _connected and name not in OF_HOSTS:
                _connect(name, group, device, min(parameters, _LARGEST_TRIAL_BYTES), trades)
        if device == "cuda":
            torch.cuda.empty_cache()
        yield mesh


def process_groups(layout: Layout, device: str, timeout: float) -> dict[str, dist.ProcessGroup]:
    """This rank's groups, by their names in the mesh. All ranks must call this."""
    if device == "cuda":
        gpus.choose_gpu(_variable("LOCAL_RANK", 0))
    try:
        if not dist.is_initialized():
            _start_world(device, timedelta(seconds=timeout))
        return _own_groups(layout, device, timeout)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"WORLD_SIZE is set, but not by torchrun ({first_line(error)})") from None
    except RuntimeError as error:
        raise RanksLost(f"the ranks could not meet ({first_line(error)})") from None


def least_device_bytes(layout: Layout, device: str, timeout: float) -> int:
    """The least memory that any rank has to itself. All ranks must call this."""
    found = _of_all_ranks(gpus.own_memory(device), layout, device, timeout)
    sharers = Counter(seat for seat, _ in found)
    return int(min(size // sharers[seat] for seat, size in found))


def least_of_ranks(value: int, layout: Layout, device: str, timeout: float) -> int:
    return min(_of_all_ranks(value, layout, device, timeout))


def _of_all_ranks(value: T, layout: Layout, device: str, timeout: float) -> list[T]:
    found = [value] * layout.ranks
    if layout.ranks > 1:
        try:
            dist.all_gather_object(found, value, process_groups(layout, device, timeout)["world"])
        except RuntimeError as error:
            raise RanksLost(f"the ranks could not meet ({first_line(error)})") from None
    return found


@contextmanager
def alone() -> Iterator[None]:
    """Within the block this rank works as a job of its own, as if torchrun had not started it."""
    with patch.dict(os.environ, WORLD_SIZE="1"):
        yield


def from_first_rank(mesh: _engine.Mesh, task: Callable[[], T]) -> T:
    """What `task` returns there, on all ranks. If it raises, all do."""
    if mesh.ranks == 1:
        return task()
    answers: list[bytes] = []
    mesh.together(lambda: answers.append(pickle.dumps(task()) if is_first_rank() else b""))
    answer: T = pickle.loads(mesh.share(answers[0])[0])
    return answer


def say_once_per_host(text: str) -> None:
    """For a failure that all ranks have. Those of one torchrun share its standard error.

    torchrun ends them all when one exits. So the others wait until the host's first rank has
    spoken, and speak themselves if it does not.
    """
    if not (dist.is_torchelastic_launched() and dist.is_initialized()):
        say(text, on_any_rank=True)
        return
    local_rank, store = _variable("LOCAL_RANK", 0), _get_default_store()
    key = f"said/{dist.get_rank() - local_rank}"
    if local_rank == 0:
        say(text, on_any_rank=True)
        with suppress(RuntimeError):
            store.set(key, "yes")
        return
    try:
        store.wait([key], _TIME_TO_SPEAK)
    except RuntimeError:
        say(text, on_any_rank=True)


def _variable(name: str, default: int, at_least: int = 0) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or int(text) < at_least:
        raise InputError(
            f"the environment variable {name} must be {at_least} or more, not {text!r}"
        )
    return int(text)


def _first_host(mesh: _engine.Mesh) -> str | None:
    """The first rank's address, or None if all ranks are on this host."""
    if ranks_on_this_host() == rank_count():
        return None
    return mesh.share((os.environ.get("MASTER_ADDR") or socket.gethostname()).encode())[0].decode()


def _start_world(device: str, timeout: timedelta) -> None:
    store, rank, size = next(rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses. Its count of
    # restarts cannot tell the attempts apart, since each host keeps its own.
    name = _announce_attempt(store, size, timeout) if rank == 0 else _learn_attempt(store, rank)
    attempt = PrefixStore(name, store)
    if device == "cuda":
        gpus.prepare_nccl(attempt, rank, size)
    backend = _BACKENDS[device]
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave, os.getpid())


def _announce_attempt(store: Store, size: int, timeout: timedelta) -> str:
    """Answers each rank's latest question, which may be a dead rank's, until all have heard."""
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    unheard = list(range(1, size))
    while unheard := [rank for rank in unheard if not store.check([f"heard/{name}/{rank}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {unheard[0]} did not come within --collective-timeout")
        for rank in unheard:
            if store.check([f"question/{rank}"]):
                store.set(f"answer/{store.get(f'question/{rank}').decode()}", name)
        time.sleep(0.01)
    return name


def _learn_attempt(store: Store, rank: int) -> str:
    question = uuid.uuid4().hex
    store.set(f"question/{rank}", question)
    name = store.get(f"answer/{question}").decode()
    store.set(f"heard/{name}/{rank}", "yes")
    return name


def _leave(process: int) -> None:
    if os.getpid() != process:  # a fork
        return
    _groups.clear()
    is_in_step = lifeline.leave()
    if dist.is_initialized() and is_in_step:
        dist.destroy_process_group()
    elif dist.is_initialized():
        # Destroying waits for collectives that will never end.
        with suppress(RuntimeError):
            _abort_process_group()


def _own_groups(layout: Layout, device: str, timeout: float) -> dict[str, dist.ProcessGroup]:
    engine_layout = layout.for_engine()
    own = {}
    # Every rank takes part in making every group, in one order.
    for rank in range(dist.get_world_size()):
        for name, members in engine_layout.groups_of(rank).items():
            if members[0] != rank:
                continue
            key = name, tuple(members), device, timeout
            if key not in _groups:
                limit = timedelta(seconds=timeout)
                _groups[key] = dist.new_group(members, limit, _BACKENDS[device])
            if dist.get_rank() in members:
                own[name] = _groups[key]
    return own


def _connect(name: str, group: dist.ProcessGroup, device: str, size: int, trades: bool) -> None:
    _engine.connect(
        *(name, group.group_name, group.rank(), group.size(), device, size),
        all_to_all=trades,
        pipeline=name in WITH_SENDS,
    )
    _connected.add((group.group_name, trades))
