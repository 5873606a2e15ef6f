"""A c10d group from a trainer to an engine. Each engine has its own, and so fails alone."""

import socket
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Self

import torch
from torch._C._distributed_c10d import BroadcastOptions, ProcessGroupGloo, Store, TCPStore

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_TO_MEET = timedelta(seconds=60)
_FOR_A_TENSOR = timedelta(seconds=600)


class Invitation:
    """The trainer's end, before the engine has joined. It listens where that can reach it."""

    def __init__(self, engine_host: str) -> None:
        family, _, _, _, address = socket.getaddrinfo(engine_host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # this only picks a route, and sends nothing
            self.host: str = probe.getsockname()[0]
        listener = socket.create_server((self.host, 0), family=family)
        self.port: int = listener.getsockname()[1]
        self._store = TCPStore(
            *(self.host, self.port, 2, True, _TO_MEET),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def accept(self) -> "WeightLink":
        return WeightLink(self._store, self.host, 0, 2)


class WeightLink:
    def __init__(self, store: Store, own_host: str, rank: int, size: int) -> None:
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=own_host)]
        options._timeout = _TO_MEET
        self._store = store
        self._group = gloo(store, rank, size, options)

    @classmethod
    def join(cls, host: str, port: int, own_host: str, rank: int, size: int) -> Self:
        return cls(TCPStore(host, port, size, False, _TO_MEET), own_host, rank, size)

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """From the trainer's tensors into the engine's."""
        options = BroadcastOptions()
        options.timeout = _FOR_A_TENSOR
        for tensor in tensors:
            self._group.broadcast([tensor], options).wait()
