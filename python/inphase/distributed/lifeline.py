"""Tells all ranks of a failure on one, and ends them. src/parallel/lifeline.h says how."""

import atexit
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from inphase import _engine
from inphase._engine import Diverged, InputError, Interrupted, OutOfMemory, RanksLost, SharedFailure
from inphase.runtime.messages import first_line

# All ranks raise these together, and have saved what they could.
_SHARED = (SharedFailure, Diverged, Interrupted)
# All ranks may well raise these, each on its own, and a script can then go on. So the others are
# ended only if they stay in the job.
_MAYBE_SHARED = (InputError, KeyboardInterrupt, SystemExit)
_SECONDS_TO_CONNECT = 60
_SECONDS_TO_GREET = 5
_SECONDS_FOR_NEWS = 1.0  # a collective can fail just before its cause is heard of
# The kernel answers these probes even for a process that is busy or stopped. So they find only a
# host that has been silent for 2 + 6 * 1 seconds.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 2, socket.TCP_KEEPCNT: 6, socket.TCP_KEEPINTVL: 1}


class _Line:
    def __init__(self, rank: int, peers: dict[int, socket.socket]) -> None:
        for peer in peers.values():
            peer.settimeout(None)
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                peer.setsockopt(socket.IPPROTO_TCP, option, value)
        self._rank = rank
        self._peers = peers
        self.watch = _engine.Lifeline({rank: peer.fileno() for rank, peer in peers.items()})
        self.is_doomed = False  # then it stays open, and bounds the time that exiting takes

    def report(self, error: BaseException) -> None:
        text = first_line(error)
        if isinstance(error, InputError | OutOfMemory | RanksLost):
            text = text.partition(": ")[2]
        self.watch.report(f"on rank {self._rank}: {text}".encode(errors="replace").decode())
        self.is_doomed |= not isinstance(error, _MAYBE_SHARED)

    def close_sockets(self) -> None:
        for peer in self._peers.values():
            peer.close()


_open: list[_Line] = []  # of each job or Trainer that is under way
_last_job_failed = False


@contextmanager
def watching(mesh: _engine.Mesh, rank: int, first_host: str | None) -> Iterator[None]:
    """All ranks enter this together. `first_host` is the first rank's, or None for this one."""
    global _last_job_failed
    try:
        peers = _accept(mesh, first_host) if rank == 0 else _call(mesh, rank, first_host)
    except OSError as error:
        raise RanksLost(f"the ranks could not meet ({first_line(error)})") from None
    _open.append(line := _Line(rank, peers))
    _last_job_failed = False
    try:
        with reporting_failures():
            yield
    finally:
        _close(line)


@contextmanager
def reporting_failures(kind: type[BaseException] = BaseException) -> Iterator[None]:
    """The other ranks hear of an exception that leaves this block, before any slow clean-up."""
    try:
        yield
    except RanksLost as lost:
        cause = _open[-1].watch.cause(_SECONDS_FOR_NEWS) if _open else ""
        _report(lost)
        if not cause or str(lost) in cause:
            raise
        raise RanksLost(cause) from None
    except kind as error:
        _report(error)
        raise


def leave() -> bool:
    """For the process's exit. Returns whether the ranks are still in step."""
    if (uncaught := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
        _report(uncaught)
    has_news = any(line.watch.cause(0) for line in _open)
    for line in list(_open):
        _close(line)
    return not (_last_job_failed or has_news)


def _report(error: BaseException) -> None:
    global _last_job_failed
    for line in [] if isinstance(error, _SHARED) else _open:
        line.report(error)
        _last_job_failed = True


def _close(line: _Line) -> None:
    if line in _open and not line.is_doomed:
        _open.remove(line)
        line.watch.close()
        line.close_sockets()


def _accept(mesh: _engine.Mesh, first_host: str | None) -> dict[int, socket.socket]:
    """The port is open only until all ranks have come. Each greets with a key and its rank."""
    any_family = first_host is not None and socket.has_dualstack_ipv6()
    with socket.create_server(
        ("127.0.0.1" if first_host is None else "", 0),
        family=socket.AF_INET6 if any_family else socket.AF_INET,
        backlog=mesh.ranks,
        dualstack_ipv6=any_family,
    ) as listener:
        key = secrets.token_bytes(16)
        mesh.share(key + listener.getsockname()[1].to_bytes(2))
        listener.settimeout(_SECONDS_TO_CONNECT)
        peers: dict[int, socket.socket] = {}
        while len(peers) < mesh.ranks - 1:
            peer, greeting = listener.accept()[0], b""
            peer.settimeout(_SECONDS_TO_GREET)
            with suppress(OSError):
                greeting = peer.recv(len(key) + 4, socket.MSG_WAITALL)
            if greeting[:-4] == key:
                peers[int.from_bytes(greeting[-4:])] = peer
            else:
                peer.close()
    return peers


def _call(mesh: _engine.Mesh, rank: int, first_host: str | None) -> dict[int, socket.socket]:
    invitation = mesh.share(b"")[0]
    key, port = invitation[:-2], int.from_bytes(invitation[-2:])
    first = socket.create_connection((first_host or "127.0.0.1", port), _SECONDS_TO_CONNECT)
    first.sendall(key + rank.to_bytes(4))
    return {0: first}


def _forget_in_child() -> None:
    """A fork that kept the sockets open would hide its parent's death."""
    while _open:
        _open.pop().close_sockets()


atexit.register(leave)
os.register_at_fork(after_in_child=_forget_in_child)
