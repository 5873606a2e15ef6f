"""Each collective on values whose result is known, for `inphase verify` and `inphase bench`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from inphase.distributed.ranks import WITH_ALL_TO_ALL, WITH_SENDS

_TIMED_RUNS = 10
_PERIOD = 251  # a prime, so that data which lands in the wrong place shows


@dataclass(frozen=True)
class Trial:
    name: str
    run: Callable[[], object]
    result: torch.Tensor  # which `run` fills
    expected: torch.Tensor  # after the first run
    sent_bytes: float  # by each rank of a ring: what nccl-tests divides by time for bus bandwidth


def trials(name: str, group: dist.ProcessGroup, device: str, size: int) -> Iterator[Trial]:
    """What the group `name` is used for, on messages of about `size` bytes, to run in order.

    The values are whole numbers in float32, so that sums are exact in any order.
    """
    rank, ranks = group.rank(), group.size()
    columns = max(size // (4 * ranks), 1)
    pattern = (torch.arange(ranks * columns, device=device) % _PERIOD).float().view(ranks, columns)
    places = torch.arange(ranks, device=device).view(ranks, 1)
    own = pattern + rank
    total = ranks * pattern + sum(range(ranks))
    others = own.nbytes * (ranks - 1) / ranks

    summed = own.clone()
    yield Trial(
        "all-reduce", lambda: dist.all_reduce(summed, group=group), summed, total, 2 * others
    )
    whole = torch.zeros_like(own)
    yield Trial(
        "all-gather",
        lambda: dist.all_gather_into_tensor(whole, own[rank : rank + 1], group),
        *(whole, pattern + places, others),
    )
    shard = torch.zeros_like(own[:1])
    yield Trial(
        "reduce-scatter",
        lambda: dist.reduce_scatter_tensor(shard, own, group=group),
        *(shard, total[rank : rank + 1], others),
    )
    if name in WITH_ALL_TO_ALL:
        yield Trial(
            "all-to-all",
            lambda: dist.all_to_all_single(whole, own, group=group),
            *(whole, pattern[rank] + places, others),
        )
    if name in WITH_SENDS:
        received = own.clone() if rank == 0 else torch.zeros_like(own)
        expected = pattern + max(rank - 1, 0)
        yield Trial("send", lambda: _pass_on(group, own, received), received, expected, own.nbytes)


def bus_bandwidths(
    groups: dict[str, dist.ProcessGroup], device: str, size: int
) -> dict[str, float]:
    """Bytes a second on the slowest rank, by "GROUP/COLLECTIVE". All ranks must call this.

    All groups of one name run at once, as they do in a step.
    """

    def slowest(seconds: float) -> float:
        """Also a barrier."""
        value = torch.tensor(seconds)
        dist.all_reduce(value, dist.ReduceOp.MAX, groups["world"])
        return float(value)

    def timed(trial: Trial, runs: int) -> float:
        started = time.perf_counter()
        for _ in range(runs):
            trial.run()
        if device == "cuda":
            torch.cuda.synchronize()
        return slowest(time.perf_counter() - started)

    rates = {}
    for name, group in sorted(groups.items()):
        for trial in trials(name, group, device, size):
            timed(trial, runs=1)
            seconds = timed(trial, _TIMED_RUNS)
            rates[f"{name}/{trial.name}"] = _TIMED_RUNS * trial.sent_bytes / seconds
    return rates


def _pass_on(group: dist.ProcessGroup, own: torch.Tensor, received: torch.Tensor) -> None:
    """Each rank sends to the next, all at once."""
    rank, last = group.rank(), group.size() - 1
    pending = [dist.isend(own, group=group, group_dst=rank + 1)] if rank < last else []
    pending += [dist.irecv(received, group=group, group_src=rank - 1)] if rank > 0 else []
    for work in filter(None, pending):
        work.wait()
