"""Ranks that stay for many tasks, since starting CUDA and NCCL takes longer than a small job."""

import faulthandler
import os
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
from parallel_ranks import FORKS, Failure, rank_environments, write_output_to

_SECONDS_FOR_A_TASK = 180


def _serve(environment, log, pipe):
    os.environ.update(environment)
    torch.set_num_threads(1)
    write_output_to(log)
    while True:
        task, kernels_only, options = pipe.recv()
        os.environ.pop("INPHASE_FORBID_FALLBACK", None)
        if kernels_only:
            os.environ["INPHASE_FORBID_FALLBACK"] = "1"
        faulthandler.dump_traceback_later(options.get("collective_timeout", 60) - 1)
        try:
            pipe.send(task(**options))
        except BaseException as error:
            traceback.print_exc()
            pipe.send(Failure(type(error).__name__, str(error)))
        faulthandler.cancel_dump_traceback_later()


class Crew:
    """After a failure it shows the ranks' output, and starts new ranks for the next task."""

    def __init__(self, count, folder):
        self._logs = [folder / f"rank-{rank}.log" for rank in range(count)]
        self._nccl = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(folder / "nccl-%p.log")}
        self._processes, self._pipes = [], []

    def run(self, task, **options):
        """What `task(**options)` returns on each rank."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((task, "INPHASE_FORBID_FALLBACK" in os.environ, options))
        outcomes, deadline = {}, time.monotonic() + _SECONDS_FOR_A_TASK
        while waiting := [pipe for pipe in self._pipes if pipe not in outcomes]:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                self._fail("the ranks hang")
            for pipe in ready:
                try:
                    outcomes[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    self._fail(f"rank {self._pipes.index(pipe)} has died")
                if isinstance(outcomes[pipe], Failure):
                    self._fail(f"rank {self._pipes.index(pipe)}: {outcomes[pipe]}")
        return [outcomes[pipe] for pipe in self._pipes]

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        for environment, log in zip(rank_environments(len(self._logs)), self._logs, strict=True):
            ours, theirs = FORKS.Pipe()
            process = FORKS.Process(target=_serve, args=(environment | self._nccl, log, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _fail(self, what):
        lines = [what]
        for process, log in zip(self._processes, self._logs, strict=True):
            lines += [f"--- {log.stem}", *log.read_text(errors="replace").splitlines()[-25:]]
            for nccl in log.parent.glob(f"nccl-{process.pid}.log"):
                lines += [line for line in nccl.read_text().splitlines() if "WARN" in line][-5:]
        self.close()
        pytest.fail("\n".join(lines), pytrace=False)
