"""This process's place among the ranks that torchrun started."""

import atexit
import itertools
import os
import pickle
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from inphase import _engine
from inphase._engine import InputError, RanksLost
from inphase.distributed.layouts import Layout
from inphase.runtime.messages import first_line, is_first_rank

T = TypeVar("T")

_meshes: dict[tuple[Layout, str, float], _engine.Mesh] = {}  # a script may train many times


def rank_count() -> int:
    return _variable("WORLD_SIZE", 1, at_least=1)


def ranks_on_this_host() -> int:
    return _variable("LOCAL_WORLD_SIZE", 1, at_least=1)


def join(layout: Layout, device: str, timeout: float) -> _engine.Mesh:
    """Meets the other ranks, which must all call this."""
    if rank_count() == 1:
        return _engine.Mesh()
    key = layout, device, timeout
    if key not in _meshes:
        try:
            _meshes[key] = _make_mesh(layout, _backend(device), timedelta(seconds=timeout))
        except ValueError as error:
            raise InputError(
                f"WORLD_SIZE is set, but not by torchrun ({first_line(error)})"
            ) from None
        except RuntimeError as error:
            raise RanksLost(f"the ranks could not meet ({first_line(error)})") from None
    return _meshes[key]


def from_first_rank(mesh: _engine.Mesh, task: Callable[[], T]) -> T:
    """What `task` returns there, on all ranks. If it raises, all do."""
    if mesh.ranks == 1:
        return task()
    answers: list[bytes] = []
    mesh.together(lambda: answers.append(pickle.dumps(task()) if is_first_rank() else b""))
    answer: T = pickle.loads(mesh.share(answers[0])[0])
    return answer


def _variable(name: str, default: int, at_least: int = 0) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or int(text) < at_least:
        raise InputError(
            f"the environment variable {name} must be {at_least} or more, not {text!r}"
        )
    return int(text)


def _backend(device: str) -> str:
    """Also picks this rank's GPU. NCCL refuses ranks that share one."""
    if device == "cpu":
        return "gloo"
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(_variable("LOCAL_RANK", 0) % gpus)
    return "gloo" if ranks_on_this_host() > gpus else "cpu:gloo,cuda:nccl"


def _start_world(backend: str, timeout: timedelta) -> None:
    store, rank, size = next(rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses. Its count of
    # restarts cannot tell the attempts apart, since each host keeps its own.
    name = _announce_attempt(store, size, timeout) if rank == 0 else _learn_attempt(store, rank)
    attempt = PrefixStore(name, store)
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=size, timeout=timeout)
    atexit.register(_leave)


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


def _leave() -> None:
    _meshes.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _make_mesh(layout: Layout, backend: str, timeout: timedelta) -> _engine.Mesh:
    if not dist.is_initialized():
        _start_world(backend, timeout)
    engine_layout = layout.for_engine()
    own_groups = {}
    # Every rank takes part in making every group, in one order.
    for rank in range(dist.get_world_size()):
        for name, members in engine_layout.groups_of(rank).items():
            if members[0] == rank:
                group = dist.new_group(members, timeout, backend)
                if dist.get_rank() in members:
                    own_groups[name] = group
    for name, group in sorted(own_groups.items()):
        _connect(group, "cuda" if "nccl" in backend else "cpu", is_pipeline=name.startswith("pp"))
    names = {name: str(group.group_name) for name, group in own_groups.items()}
    return _engine.Mesh(engine_layout, dist.get_rank(), names)


def _connect(group: dist.ProcessGroup, device: str, is_pipeline: bool) -> None:
    """NCCL connects on first use, which blocks, and takes memory that a step would not expect."""
    token = torch.zeros(1, device=device)
    dist.all_reduce(token, group=group)
    last = group.size() - 1
    pairs = sorted({*itertools.pairwise(range(last + 1)), (0, last)}) if is_pipeline else []
    for pair in pairs:
        for sender, receiver in (pair, pair[::-1]):
            if group.rank() == sender:
                dist.send(token, group=group, group_dst=receiver)
            elif group.rank() == receiver:
                dist.recv(token, group=group, group_src=sender)
    token.item()
