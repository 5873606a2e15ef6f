"""Faults to plant in a rank. A fatal one leaves the file `struck`, which tells its time."""

import ctypes
import os
import re
import resource
import signal
import time
from pathlib import Path

import torch
from inphase import Trainer, _engine, _testing
from inphase.training.evaluation import Evaluation
from parallel_ranks import own_rank, parity_reward
from parallel_tasks import command

PAST_THE_GRACE = 6  # seconds


def die():
    Path("struck").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_reward(sample):
    """The first group is rewarded while the others are still being sampled."""
    die()


def die_beside_busy_ranks(sample):
    """The victim leaves a fork behind. The others hold the GIL, and are in no collective."""
    if own_rank() != 1:
        Path(f"busy-{own_rank()}").touch()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            ctypes.PyDLL(None).sleep(600)
    while len([*Path().glob("busy-*")]) < 2:
        time.sleep(0.01)
    if os.fork() == 0:
        deadline = time.monotonic() + 600
        while not Path("over").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        os._exit(0)
    die()


def fail_beside_a_slow_rank(sample):
    if sample.group_index >= 2 and own_rank() == 1:
        raise ValueError("no grader")
    if sample.group_index >= 2 and not Path("waited").exists():
        Path("waited").touch()
        time.sleep(PAST_THE_GRACE)
    return parity_reward(sample)


def raise_error():
    Path("struck").touch()
    raise ZeroDivisionError("a bug")


def run_out_of_memory():
    Path("struck").touch()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e-9)
    else:
        used = 1024 * int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**25, used + 2**25))


def strike_second_rank(fault, when):
    """Before its second step, or before its second evaluation."""
    owner, name = (_engine.Run, "begin_step") if when == "step" else (Evaluation, "measure")
    real, calls = getattr(owner, name), []

    def struck(*arguments, **keywords):
        calls.append(name)
        if own_rank() == 1 and len(calls) == 2:
            fault()
        return real(*arguments, **keywords)

    setattr(owner, name, struck)


def export_slowly():
    real = _engine.Run.export_results

    def slow(run):
        time.sleep(PAST_THE_GRACE if own_rank() == 0 else 0)
        real(run)

    _engine.Run.export_results = slow


def verify_with_fault(fault, words, collective_timeout):
    Mesh, Run, sample = _engine.Mesh, _engine.Run, Trainer.sample
    all_gather, meshes = torch.distributed.all_gather_into_tensor, []
    kind, _, only_in = fault.partition(" in ")

    def make_mesh(*arguments):
        meshes.append((Mesh(*arguments), arguments))
        return meshes[-1][0]

    def make_run(folder, out, options, *rest):
        mesh, arguments = meshes[-1]
        if arguments and kind in ("slice", "leak") and only_in in ("", options.dtype):
            _testing.break_cp(mesh, arguments[2]["cp"], kind)
        run = Run(folder, out, options, *rest)
        if kind == "unsummed":
            _testing.forget_tp_sum(run.model, "linear_attn.norm.weight")
        return run

    def sample_too_hot(trainer, *arguments, **keywords):
        is_struck = kind == "sampler" and trainer._options.dtype == only_in
        return sample(trainer, *arguments, **keywords, temperature=1.2 if is_struck else 1)

    def flip_a_bit(whole, *rest):
        all_gather(whole, *rest)
        if kind == "flipped bit" and own_rank() == 1:
            whole.view(torch.int32)[-1, -1] ^= 1

    _engine.Mesh, _engine.Run, Trainer.sample = make_mesh, make_run, sample_too_hot
    torch.distributed.all_gather_into_tensor = flip_a_bit
    return command([*words, f"--collective-timeout={collective_timeout}"])
