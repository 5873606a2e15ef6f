"""examples/train.sbatch under a real Slurm of one node. `make test-slurm` runs this, as root.

The daemons get a network namespace of their own, which has only a loopback. The node's three GPUs
are stand-ins that Slurm hands out, so the ranks compute on the CPU.
"""

import ctypes
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import inphase
import pytest
from edge_support import ROOT, read_metrics, write_model_files, write_rows
from inphase import _engine
from parallel_checks import assert_same_training

NEW_NETWORK_NAMESPACE = 0x40000000
SLURM_CONF = """
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} Gres=gpu:3
PartitionName=all Nodes=ALL Default=YES State=UP
"""
GRES_CONF = "".join(f"Name=gpu File=/dev/{name}\n" for name in ("full", "random", "urandom"))

# Its ranks leave their process ids, and take their time while the file `slow` is there.
REWARD = """
import os, pathlib, time

def reward(sample):
    pathlib.Path(f"rank-{os.environ.get('RANK')}.pid").write_text(str(os.getpid()))
    time.sleep(0.2 * os.path.exists("slow"))
    return sum(sample.tokens[-sample.response_length :]) % 7 / 2
"""
STEPS = 12


def call(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module", autouse=True)
def slurm():
    assert ctypes.CDLL(None).unshare(NEW_NETWORK_NAMESPACE) == 0, "this check must run as root"
    call("ip", "link", "set", "lo", "up")
    # With 127.0.0.1 alone, the C library tells Slurm that the host has no IPv4.
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    with ExitStack() as held:
        root = Path(held.enter_context(tempfile.TemporaryDirectory()))  # short enough for sockets
        host, cpus = socket.gethostname().partition(".")[0], os.cpu_count()
        (root / "slurm.conf").write_text(SLURM_CONF.format(root=root, host=host, cpus=cpus))
        (root / "gres.conf").write_text(GRES_CONF)
        patch = held.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(root / "slurm.conf"))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

        def start(*command):
            daemon = held.enter_context(subprocess.Popen(command))
            held.callback(daemon.terminate)

        call("mungekey", f"--keyfile={root}/munge.key-file")
        files = [f"--{name}={root}/munge.{name}" for name in ("key-file", "pid-file", "seed-file")]
        start("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: call("sinfo", "--noheader", "--format=%T") == "idle")
        yield
        call("scancel", "--partition=all")
        wait_until(lambda: not call("squeue", "--noheader"))


class Job:
    """The example, with its 4 nodes of 8 GPUs overridden as a user would."""

    def __init__(self, *flags):
        size = ["--nodes=1", "--gpus-per-node=2"]
        script = ROOT / "examples/train.sbatch"
        self.id = call("sbatch", "--parsable", *size, script, "recipe.yaml", *flags)

    def state(self):
        return re.search(r"JobState=(\w+)", call("scontrol", "show", "job", self.id))[1]

    def output(self):
        return Path(f"slurm-{self.id}.out").read_text()

    def wait_for_a_step(self):
        wait_until(lambda: Path("run/metrics.jsonl").exists() or self.has_ended())
        assert not self.has_ended(), self.output()

    def has_ended(self):
        return self.state() not in ("PENDING", "RUNNING", "COMPLETING")

    def final_state(self):
        wait_until(self.has_ended)
        print(self.output())
        return self.state()


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Writes the job's files, and trains on one rank."""
    monkeypatch.chdir(tmp_path)
    Path("grade.py").write_text(REWARD)
    recipe = {
        "model": str(write_model_files(tmp_path / "model")),
        "data": str(write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?"} for n in range(9)])),
        **{"reward": "grade.py:reward", "out": "run", "random_weights": True, "device": "cpu"},
        **{"steps": STEPS, "batch_size": 2, "group_size": 4, "max_new_tokens": 6},
        **{"lr": 1e-3, "adam_eps": 1e-2},
    }
    Path("recipe.yaml").write_text(json.dumps(recipe))
    inphase.train("recipe.yaml", out="alone")
    return tmp_path / "alone"


def assert_finishes_as_one_rank(job, alone):
    assert job.final_state() == "COMPLETED"
    assert_same_training(Path("run"), alone, steps=[STEPS])


def test_the_job_trains_as_one_rank_does(alone):
    job = Job("--pp", "2")
    assert_finishes_as_one_rank(job, alone)
    assert "2 ranks: DP 1 with --pp 2" in job.output()


def test_a_cancelled_job_saves_and_the_same_line_resumes_it(alone):
    Path("slow").touch()
    job = Job()
    job.wait_for_a_step()
    call("scancel", job.id)
    assert job.final_state() == "CANCELLED"
    saved = _engine.latest_checkpoint("run").step
    assert 0 < saved == len(read_metrics(Path("run"))) < STEPS

    Path("slow").unlink()
    assert_finishes_as_one_rank(job := Job(), alone)
    assert f"resuming after step {saved}" in job.output()


def test_a_requeued_job_resumes_and_keeps_its_log(alone):
    Path("slow").touch()
    job = Job()
    job.wait_for_a_step()
    call("scontrol", "requeue", job.id)
    wait_until(lambda: job.state() == "PENDING")
    Path("slow").unlink()
    assert_finishes_as_one_rank(job, alone)
    assert re.search(r"stopped: step (\d+) is saved.*resuming after step \1", job.output(), re.S)


def test_a_killed_rank_is_restarted(alone):
    Path("slow").touch()
    job = Job("--save-every", "1")
    wait_until(Path("run/checkpoints/step-000001").exists)
    os.kill(int(Path("rank-1.pid").read_text()), signal.SIGKILL)
    Path("slow").unlink()
    assert_finishes_as_one_rank(job, alone)
    assert "resuming after step" in job.output()


def test_bad_input_fails_the_job():
    job = Job("--tp", "3")
    assert job.final_state() == "FAILED"
    assert "inphase: error: --tp 3 needs a multiple of 3 ranks" in job.output()
