"""Every rank is gone soon after one has failed. No launcher helps here, as on several hosts."""

import json
import sys
import time
from contextlib import ExitStack
from functools import partial

import parallel_faults as faults
import pytest
from edge_support import start_python, write_rows
from inphase import _engine
from parallel_hosts import run_on_two_hosts
from parallel_ranks import Commands, rank_environments

pytestmark = pytest.mark.slow

PROMISED_SECONDS = 15
HANG_GUARD = 90

# The first rank waits for the GPU, which waits in a collective that the second never joins.
STUCK_IN_A_COLLECTIVE = """
import os, pathlib, sys, time
import inphase, torch

trainer = inphase.Trainer(sys.argv[1], device=sys.argv[2], tp=2)
values = torch.ones(1000, device=sys.argv[2])
torch.distributed.all_reduce(values)
assert values[0] == 2
if os.environ["RANK"] == "1":
    time.sleep(0.5)
    pathlib.Path("struck").touch()
    raise ZeroDivisionError("a bug")
try:
    torch.distributed.all_reduce(values)
    values.sum().item()
finally:
    time.sleep(600)
"""

GOES_ON_AFTER_A_REFUSAL = f"""
import json, sys, time
import inphase

options = json.loads(sys.argv[1])
inphase.train(**options)
try:
    inphase.train(**options | {{"steps": 1}})
except inphase.InputError:
    time.sleep({faults.PAST_THE_GRACE})
    inphase.train(**options | {{"steps": 3}})
"""

# Two hosts, whose cable is pulled once they train.
CUT_CABLE = """
set +e
export WORLD_SIZE=2 MASTER_ADDR=10.0.0.1 MASTER_PORT=29500
RANK=0 timeout -s KILL 120 "$@" & one=$!
RANK=1 nsenter --net --target $second timeout -s KILL 120 "$@" & other=$!
until [ -e run/metrics.jsonl ] || ! kill -0 $one; do sleep 0.05; done
ip link set cable down; touch struck
wait $one; echo $?; wait $other; echo $?
"""


@pytest.fixture
def job(jobs, tmp_path):
    def options(name):
        on_kernels = {"dtype": "bfloat16"} if jobs.device == "cuda" else {}
        return jobs.options(name) | on_kernels | {"out": tmp_path / "run", "eval_data": None}

    return options


def seconds_since_the_fault(folder):
    return time.time() - (folder / "struck").stat().st_mtime


def last_words(ranks, folder):
    """Each rank's status and error, once all have ended in time."""
    statuses = ranks.statuses(HANG_GUARD)
    seconds = seconds_since_the_fault(folder)
    print(f"all ranks were gone after {seconds:.1f} s")
    assert seconds < PROMISED_SECONDS
    return statuses, [out.rpartition("inphase: error: ")[2] for out in ranks.outputs()]


@pytest.mark.nccl
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_a_rank_is_killed_while_sampling(job, layout, tmp_path):
    options = {
        "reward": f"{faults.__file__}:die_in_reward",
        "max_new_tokens": 300,
        "cache_gib": 0.1,
    }
    with Commands(2, tmp_path, job("wide grpo") | layout | options) as ranks:
        statuses, errors = last_words(ranks, tmp_path)
    assert statuses[0] == -9
    assert statuses[1] == 1
    assert errors[1].startswith("rank 0 has died")


def test_ranks_that_are_busy_in_a_users_code_end_too(job, tmp_path):
    options = job("hybrid grpo") | {"reward": f"{faults.__file__}:die_beside_busy_ranks"}
    try:
        with Commands(3, tmp_path, options) as ranks:
            statuses, errors = last_words(ranks, tmp_path)
    finally:
        (tmp_path / "over").touch()
    assert statuses == [1, -9, 1]
    assert [error.startswith("rank 1 has died") for error in errors] == [True, False, True]


@pytest.mark.nccl
@pytest.mark.parametrize("when", ["step", "evaluation"])
def test_all_ranks_name_the_one_that_ran_out_of_memory(job, when, tmp_path):
    short, long = {"input_ids": [1, 2, 3]}, {"input_ids": [5] * 200}
    options = job("wide") | {"tp": 2, "batch_size": 100, "microbatch_tokens": 20_000}
    options["data"] = write_rows(tmp_path / "rows.jsonl", [short] * 100 + [long] * 100)
    if when == "evaluation":
        options |= {"steps": 1, "eval_data": options["data"]}
    prepare = partial(faults.strike_second_rank, faults.run_out_of_memory, when)
    with Commands(2, tmp_path, options, prepare) as ranks:
        statuses, errors = last_words(ranks, tmp_path)
    assert statuses == [1, 1]
    assert errors[0].startswith("on rank 1: the ")
    for error in errors:
        assert "ran out of memory" in error
        assert "died" not in error


@pytest.mark.nccl
def test_an_exception_on_one_stage_ends_all(job, tmp_path):
    prepare = partial(faults.strike_second_rank, faults.raise_error, "step")
    with Commands(2, tmp_path, job("wide") | {"pp": 2}, prepare) as ranks:
        statuses, errors = last_words(ranks, tmp_path)
    assert statuses == [1, 1]
    assert errors[0].startswith("on rank 1: ZeroDivisionError: a bug")


def run_script(code, folder, *arguments):
    """Each of two ranks' status and standard error."""
    with ExitStack() as held:
        ranks = []
        for environment in rank_environments(2):
            process = start_python("-c", code, *arguments, env=environment, cwd=folder)
            ranks.append(held.enter_context(process))
            held.callback(process.kill)
        errors = [rank.communicate(timeout=HANG_GUARD)[1] for rank in ranks]
    print(*errors, sep="\n---\n")
    return [rank.returncode for rank in ranks], errors


@pytest.mark.nccl
def test_an_exception_in_a_users_loop_frees_a_rank_that_waits_for_it(jobs, tmp_path):
    statuses, errors = run_script(STUCK_IN_A_COLLECTIVE, tmp_path, jobs.model("wide"), jobs.device)
    assert seconds_since_the_fault(tmp_path) < PROMISED_SECONDS
    assert statuses == [1, 1]
    assert errors[1].splitlines()[-1].endswith("ZeroDivisionError: a bug")
    assert "inphase: error: on rank 1: ZeroDivisionError: a bug" in errors[0]


def test_ranks_end_when_a_host_falls_silent(job, tmp_path):
    options = job("hybrid") | {"device": "cpu", "steps": 10**6, "save_every": 0}
    (tmp_path / "recipe.yaml").write_text(json.dumps(options, default=str))
    train = [sys.executable, "-m", "inphase", "train", "recipe.yaml"]
    result = run_on_two_hosts(CUT_CABLE, tmp_path, *train)
    assert seconds_since_the_fault(tmp_path) < PROMISED_SECONDS
    assert result.stdout.split() == ["1", "1"], result.stderr
    assert result.stderr.count("or its host cannot be reached") == 2


@pytest.mark.nccl
def test_a_failed_reward_waits_for_slow_ranks_and_saves(job, tmp_path):
    options = {"reward": f"{faults.__file__}:fail_beside_a_slow_rank", "batch_size": 2}
    options |= {"save_every": 0, "cache_gib": 0.1, "fsdp": True, "updates_per_step": 1}
    with Commands(2, tmp_path, job("wide grpo") | options) as ranks:
        assert ranks.statuses(HANG_GUARD) == [2, 2]
        assert all("no grader" in out for out in ranks.outputs())
    assert _engine.latest_checkpoint(str(tmp_path / "run")).step == 1


def test_ranks_that_have_finished_do_not_cut_the_export_short(job, tmp_path):
    with Commands(2, tmp_path, job("hybrid") | {"steps": 1}, faults.export_slowly) as ranks:
        assert ranks.statuses(HANG_GUARD) == [0, 0]
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_a_script_goes_on_after_all_ranks_refused_a_job(job, tmp_path):
    options = json.dumps(job("hybrid") | {"steps": 2}, default=str)
    assert run_script(GOES_ON_AFTER_A_REFUSAL, tmp_path, options)[0] == [0, 0]
    assert _engine.latest_checkpoint(str(tmp_path / "run")).step == 3
