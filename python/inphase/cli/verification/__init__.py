"""`inphase verify`: checks a layout's collectives, training and sampling against one device."""

import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from pathlib import Path

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.cli.verification import sampling, training
from inphase.cli.verification.subject import Finding, Subject
from inphase.config.options import VerifyOptions
from inphase.config.schema import flag, options_of
from inphase.distributed.collectives import trials
from inphase.distributed.gpus import describe_links
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import (
    from_first_rank,
    join,
    process_groups,
    rank_count,
    ranks_on_this_host,
)
from inphase.hf.source import ModelSource
from inphase.runtime.messages import count, is_first_rank

# Where two experts or keys score almost alike, a correct layout may choose the other. That is rare,
# and depends on the data; a wrong sum does not.
_DRAWS_WITH_CHOICES = 5
_LAST_LINES = 30


class Mismatch(Exception):
    """The layout does not work as one device does."""


def verify(options: VerifyOptions) -> None:
    _engine.check_device(options.device)
    source = ModelSource(options.model, random_weights=options.shrink)
    asked = options.dp * options.tp * options.cp * options.pp
    ranks = asked if rank_count() == 1 else rank_count()
    if ranks == 1:
        raise InputError("there is nothing to compare one device with; give a layout or --dp")
    layout = Layout.checked(options, ranks, source.folder)
    if layout.dp < options.dp:
        raise InputError(f"DP {options.dp} with {layout.flags} needs {asked} ranks, not {ranks}")
    if rank_count() == 1:
        _launch(options, ranks)
        return
    size = source.info.parameter_count
    with (
        join(layout, options.device, options.collective_timeout, size) as mesh,
        _scratch_folder(mesh, options) as folder,
    ):
        links = describe_links(mesh, options.device)
        _show(f"comparing one device with DP {layout.dp} with {layout.flags}: {links}")
        fault = _first_fault(Subject(source, options, layout, mesh, folder))
    if fault and is_first_rank():
        raise Mismatch(fault)


def _launch(options: VerifyOptions, ranks: int) -> None:
    """Runs the same command under torchrun, whose own account of a failure is left out."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={ranks}", "-m", "inphase", "verify"]
    for name in options_of(VerifyOptions):
        if isinstance(value := getattr(options, name), bool):
            command.append(flag(name if value else f"no_{name}"))
        elif value is not None:
            command.append(f"{flag(name)}={value}")
    variables = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1)), **os.environ}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(
            command,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as torchrun:
            for line in torchrun.stdout or ():
                _show(line.rstrip())
        errors.seek(0)
        lines = errors.read().splitlines()
    if torchrun.returncode != 0:
        causes = filter(None, (line.partition("inphase: error: ")[2] for line in lines))
        raise Mismatch(next(causes, "\n".join(["the ranks failed:", *lines[-_LAST_LINES:]])))


def _show(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)


@contextmanager
def _scratch_folder(mesh: _engine.Mesh, options: VerifyOptions) -> Iterator[Path]:
    parent = options.scratch or (None if ranks_on_this_host() == rank_count() else ".")
    with ExitStack() as held:

        def make() -> Path:
            name = held.enter_context(tempfile.TemporaryDirectory("", "inphase-verify-", parent))
            return Path(name).absolute()

        def look() -> None:
            if not folder.is_dir():
                raise InputError(f"{folder} is not there; give --scratch a folder that all share")

        folder = from_first_rank(mesh, make)
        mesh.together(look)
        yield folder


def _first_fault(subject: Subject) -> str:
    """Each check relies on those before it."""
    checks: list[Callable[[int], Finding]] = [
        partial(training.check_float32, subject),
        partial(sampling.check, subject, "float32"),
        partial(training.check_bfloat16, subject),
        partial(sampling.check, subject, "bfloat16"),
    ]
    info = subject.source.info
    draws = _DRAWS_WITH_CHOICES if info.experts or info.has_indexers else 1
    finding = _check_collectives(subject)
    _show(finding.text)
    for check in checks:
        if finding.fault:
            break
        for seed in range(draws):
            if seed > 0:
                _show("the runs differ, as when rounding tips a near tie; trying other data")
            with redirect_stderr(io.StringIO()):  # the runs' progress
                finding = check(seed)
            if not finding.fault:
                break
        _show(finding.text)
    return finding.fault


def _check_collectives(subject: Subject) -> Finding:
    options, wrong = subject.options, []
    groups = process_groups(subject.layout, options.device, options.collective_timeout)
    for name, group in sorted(groups.items()):
        for trial in trials(name, group, options.device, int(options.message_mib * 2**20)):
            trial.run()
            if not torch.equal(trial.result, trial.expected):
                wrong.append(f"{trial.name} in the group '{name}'")
    for rank, message in enumerate(subject.mesh.share(pickle.dumps(wrong))):
        if theirs := pickle.loads(message):
            text = f"Wrong values on rank {rank}: {', '.join(theirs)}."
            return Finding(text, "a collective gave wrong values; suspect NCCL or the network")
    size = f"{options.message_mib:g} MiB"
    return Finding(f"The collectives of {count(len(groups), 'group')} carry {size} intact.")
