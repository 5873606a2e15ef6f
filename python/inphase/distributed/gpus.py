"""Each rank's GPU, and NCCL's settings. A GPU's tensors always go through NCCL."""

import json
import os
import socket
from typing import NamedTuple

import torch
from torch.distributed import Store  # type: ignore[attr-defined]

from inphase import _engine
from inphase.runtime.messages import count, say


class Seat(NamedTuple):
    host: str
    gpu: str  # its UUID, since ranks that each see one GPU all call theirs 0


def choose_gpu(local_rank: int) -> None:
    torch.cuda.set_device(local_rank % torch.cuda.device_count())


def prepare_nccl(store: Store, rank: int, size: int) -> None:
    """All ranks call this before NCCL first reads its settings. The user's own settings stay."""
    store.set(f"seat/{rank}", json.dumps(_own_seat("cuda")))
    seats = [Seat(*json.loads(x)) for x in store.multi_get([f"seat/{n}" for n in range(size)])]
    for name, value in nccl_settings(seats, rank).items():
        os.environ.setdefault(name, value)
    if (gpus := len({seat.gpu for seat in seats})) < size:
        say(
            f"{size} ranks share {count(gpus, 'GPU')}, so NCCL goes through sockets, slowly; "
            "give them --recompute all and --cache-gib, or each takes all free memory for its own"
        )


def describe_links(mesh: _engine.Mesh, device: str) -> str:
    """Such as "16 ranks on 16 GPUs of 2 hosts, over NCCL". All ranks must call this."""
    seats = [Seat(*json.loads(x)) for x in mesh.share(json.dumps(_own_seat(device)).encode())]
    ranks, hosts = count(mesh.ranks, "rank"), count(len({seat.host for seat in seats}), "host")
    if device == "cpu":
        return f"{ranks} on the CPUs of {hosts}, over Gloo"
    return f"{ranks} on {count(len({seat.gpu for seat in seats}), 'GPU')} of {hosts}, over NCCL"


def own_memory(device: str) -> tuple[Seat, int]:
    """The bytes of this rank's GPU or host, which all ranks with the same seat share."""
    if device == "cuda":
        return _own_seat(device), torch.cuda.get_device_properties(None).total_memory
    return _own_seat(device), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _own_seat(device: str) -> Seat:
    gpu = str(torch.cuda.get_device_properties(None).uuid) if device == "cuda" else ""
    return Seat(socket.gethostname(), gpu)


def nccl_settings(seats: list[Seat], rank: int) -> dict[str, str]:
    # By default NCCL allocates for an algorithm when some message size first selects it, which may
    # be when memory is full.
    settings = {"NCCL_RUNTIME_CONNECT": "0"}
    gpus = [seat.gpu for seat in seats]
    if len(set(gpus)) == len(gpus):
        return settings
    settings["NCCL_IB_DISABLE"] = "1"
    if len({seat.host for seat in seats}) == 1:
        settings["NCCL_SOCKET_IFNAME"] = "lo"
    # NCCL refuses two ranks of one host on one GPU, so each poses as a host of its own.
    if gpus.count(gpus[rank]) > 1:
        settings["NCCL_HOSTID"] = f"{seats[rank].host}-rank-{rank}"
    return settings
