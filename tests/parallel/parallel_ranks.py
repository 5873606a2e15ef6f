"""Starts real ranks quickly, as forks of one process that has imported inphase."""

import atexit
import json
import multiprocessing
import os
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from multiprocessing.connection import wait

import inphase
import torch
from inphase import cli
from inphase.libraries import reasoning_gym
from inphase.slime.stock import generate
from torch.distributed import distributed_c10d

COLLECTIVE_TIMEOUT = 120
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["inphase", __name__])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(count):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {name: value for name, value in os.environ.items() if name.startswith("INPHASE_")}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def write_output_to(path):
    with open(path, "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)


def vary_rows_by_rank():
    reasoning_gym._INSTRUCTION = f"Rank {own_rank()}"


def length_reward(sample):
    return sample.response_length


def parity_reward(sample):
    return sum(sample.tokens[-sample.response_length :]) % 7 / 2


def once_not_finite(args, batch, logits, reducer):
    """In the first step, and only for the last sample, which one replica holds."""
    factor = 1.0 if hasattr(args, "has_failed") else float("nan")
    args.has_failed = True
    return sum(each.sum() for each in logits.log_probs) + factor * logits.log_probs[-1].sum(), {}


async def two_turns(args, sample, sampling_params):
    sample.tokens = [3 + sample.group_index, 5]
    for _ in range(1 + sample.index % 2):
        await generate(args, sample, sampling_params)
    return sample


def entropic_loss(args, batch, logits, reducer):
    gains = torch.cat(logits.log_probs) * torch.cat(batch["advantages"])
    return reducer(torch.cat(logits.entropy)) ** 2 / 20 - reducer(gains), {}


def own_rank():
    return int(os.environ["RANK"])


def failing_reward(sample):
    if own_rank() > 0 and os.path.exists(sample.metadata["flag"]):
        raise ValueError("no grader")
    return parity_reward(sample)


@cache
def _shorten_collectives():
    for group in distributed_c10d._world.pg_map:
        backend = group._get_backend(torch.device("cpu"))
        assert backend.options._timeout == timedelta(seconds=COLLECTIVE_TIMEOUT)
        group.set_timeout(timedelta(seconds=1))


def stalling_reward(sample):
    """The others' limit is short only from here on, where they wait for the stalled rank."""
    if own_rank() == 1:
        time.sleep(600)
    _shorten_collectives()
    return parity_reward(sample)


@dataclass
class Failure:
    kind: str
    message: str


def run_rank(environment, task, options, prepare, report):
    os.environ.pop("INPHASE_FORBID_FALLBACK", None)  # the fork server may have started under it
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        if prepare:
            prepare()
        report.send((task or inphase.train)(**options))
    except BaseException as error:
        kind = "InputError" if isinstance(error, inphase.InputError) else type(error).__name__
        report.send(Failure(kind, str(error)))


class Ranks:
    """`inphase.train(**options)` on each of some ranks."""

    def __init__(self, count, options, prepare=None, task=None):
        options = {"collective_timeout": COLLECTIVE_TIMEOUT} | options
        self.processes, self.reports = [], []
        for environment in rank_environments(count):
            reader, writer = FORKS.Pipe(duplex=False)
            arguments = environment, task, options, prepare, writer
            self.processes.append(FORKS.Process(target=run_rank, args=arguments))
            self.processes[-1].start()
            self.reports.append(reader)
            writer.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def outcome(self, rank, timeout=180):
        assert wait([self.reports[rank]], timeout), f"rank {rank} hangs"
        return self.reports[rank].recv()

    def outcomes(self):
        return [self.outcome(rank) for rank in range(len(self.processes))]


def run_command(environment, folder, prepare):
    os.environ.pop("INPHASE_FORBID_FALLBACK", None)
    os.environ.update(environment)
    torch.set_num_threads(1)
    os.chdir(folder)
    write_output_to(f"rank-{own_rank()}.log")
    if prepare:
        prepare()
    try:
        status = cli.main(["train", "recipe.yaml"])
    except Exception:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()  # which a fork would skip
    sys.exit(status)


class Commands(Ranks):
    """`inphase train` on each of some ranks, in `folder`, up to the process's end."""

    def __init__(self, count, folder, options, prepare=None):
        (folder / "recipe.yaml").write_text(json.dumps(options, default=str))
        self._logs = [folder / f"rank-{rank}.log" for rank in range(count)]
        self.processes = [
            FORKS.Process(target=run_command, args=(environment, folder, prepare))
            for environment in rank_environments(count)
        ]
        for process in self.processes:
            process.start()

    def statuses(self, timeout):
        deadline = time.monotonic() + timeout
        # `join` would also wait for a rank's own forks.
        while any(each.is_alive() for each in self.processes) and time.monotonic() < deadline:
            time.sleep(0.02)
        print(*self.outputs(), sep="\n---\n")
        return [process.exitcode for process in self.processes]

    def outputs(self):
        return [log.read_text(errors="replace") for log in self._logs]


def train(count, options, prepare=None):
    """The first rank's metrics."""
    with Ranks(count, options, prepare) as ranks:
        outcomes = ranks.outcomes()
    assert not any(isinstance(each, Failure) for each in outcomes), outcomes
    return outcomes[0]
