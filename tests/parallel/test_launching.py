"""Jobs as users start them: under torchrun, on two hosts, and with layouts that cannot be."""

import json
import re
import sys

import pytest
from edge_support import read_metrics, run_python, start_python, write_model_files
from inphase import InputError, cli, train
from inphase.config.options import LayoutOptions
from inphase.config.schema import with_defaults
from inphase.distributed.layouts import Layout
from parallel_checks import assert_same_training
from parallel_hosts import run_on_two_hosts
from parallel_ranks import Ranks, free_port, vary_rows_by_rank

TORCHRUN = ["-m", "torch.distributed.run"]

CRASH_ONCE = """
import os, signal

calls = 0

def reward(sample):
    global calls
    calls += 1
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], calls) == ("1", "0", 12):
        os.kill(os.getpid(), signal.SIGKILL)
    return sum(sample.tokens[-sample.response_length :]) % 7 / 2
"""

# The survivor is busy, so its host restarts it without counting a failure.
CRASH_BESIDE_A_BUSY_RANK = """
import os, signal, time

def reward(sample):
    if sample.group_index >= 7 and not os.path.exists("crashed"):
        if os.environ["RANK"] == "1":
            while not os.path.exists("busy"):
                time.sleep(0.01)
            open("crashed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        open("busy", "w").close()
        time.sleep(600)  # until its host stops it
    return sum(sample.tokens[-sample.response_length :]) % 7 / 2
"""

# torchrun ends the first rank once the second has gone, which must not cost the message.
FAIL_WITH_A_SLOW_FIRST_RANK = """
import os, time
from inphase import cli

say = cli.say_once_per_host

def say_late(text):
    time.sleep({delay} if os.environ["RANK"] == "0" else 0)
    say(text)

cli.say_once_per_host = say_late

def reward(sample):
    raise OSError("no grader")
"""

TWO_HOSTS = """
python=$1; shift
launch="-m torch.distributed.run --nnodes=2 --nproc-per-node=2 --master-addr=10.0.0.1"
nsenter --net --target $second "$python" $launch --node-rank=1 "$@" & other=$!
"$python" $launch --node-rank=0 "$@"
wait $other
"""


def write_recipe(folder, options):
    (folder / "recipe.yaml").write_text(json.dumps(options, default=str))
    return folder / "recipe.yaml"


@pytest.mark.slow
def test_torchrun_restarts_a_crashed_job_and_it_resumes(jobs, tmp_path):
    (tmp_path / "grade.py").write_text(CRASH_ONCE)
    options = jobs.options("hybrid grpo") | {"reward": "grade.py:reward", "out": tmp_path / "run"}
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    recipe = write_recipe(tmp_path, options)
    result = run_python(*launch, "-m", "inphase", "train", recipe, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("resuming after step 1") == 1
    assert_same_training(tmp_path / "run", jobs.alone("hybrid grpo"), steps=(1, 2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 3])
def test_a_failed_reward_is_told_once_under_torchrun(jobs, tmp_path, delay):
    (tmp_path / "grade.py").write_text(FAIL_WITH_A_SLOW_FIRST_RANK.format(delay=delay))
    options = {"reward": "grade.py:reward", "out": tmp_path / "run", "eval_data": None}
    recipe = write_recipe(tmp_path, jobs.options("hybrid grpo") | options)
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
    result = run_python(*launch, "-m", "inphase", "train", recipe, cwd=tmp_path, timeout=300)
    assert result.returncode != 0
    assert len(re.findall("inphase: error: .*no grader", result.stderr)) == 1, result.stderr


@pytest.mark.slow
def test_hosts_that_count_their_restarts_differently_meet_again(jobs, tmp_path):
    (tmp_path / "grade.py").write_text(CRASH_BESIDE_A_BUSY_RANK)
    options = {"reward": "grade.py:reward", "out": tmp_path / "run", "collective_timeout": 90}
    recipe = write_recipe(tmp_path, jobs.options("hybrid grpo") | options)
    launch = [*TORCHRUN, "--nnodes=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    command = [*launch, "-m", "inphase", "train", recipe]
    with start_python(*command, cwd=tmp_path) as other_host:
        try:
            result = run_python(*command, cwd=tmp_path, timeout=300)
            errors = result.stderr + other_host.communicate(timeout=60)[1]
        finally:
            other_host.terminate()
    assert (result.returncode, other_host.returncode) == (0, 0), errors
    assert errors.count("resuming after step 1") == 1
    assert_same_training(tmp_path / "run", jobs.alone("hybrid grpo"), steps=(1, 2, 3))


def on_two_hosts(folder, *words):
    """The standard output of `inphase WORDS` on two ranks of each."""
    result = run_on_two_hosts(TWO_HOSTS, folder, sys.executable, "-m", "inphase", *words)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_verify_takes_the_ranks_of_two_hosts(jobs, tmp_path):
    out = on_two_hosts(tmp_path, "verify", "--model", jobs.model("hybrid"), "--pp=2")
    assert "DP 2 with --pp 2: 4 ranks" in out
    assert "In bfloat16, the log-probabilities" in out
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_job_spans_two_hosts(jobs, tmp_path):
    options = jobs.options("hybrid") | {"out": tmp_path / "run", "tp": 2, "pp": 2}
    on_two_hosts(tmp_path, "train", write_recipe(tmp_path, options))
    assert len(read_metrics(tmp_path / "run")) == 3
    assert_same_training(tmp_path / "run", jobs.alone("hybrid"), steps=(1, 2, 3))


@pytest.mark.parametrize(
    ("ranks", "flags", "exact", "message"),
    [
        (8, {"tp": 8}, False, "--tp 8 does not divide .* 4 Gated DeltaNet key heads.*: --tp 4;"),
        (6, {"tp": 4}, False, "needs a multiple of 4 ranks. The nearest on 6 ranks: --tp 2;"),
        (4, {"pp": 4}, False, "--pp 4 is more than the model's 3 layers.*: --pp 2;"),
        (2, {"sp": True}, False, "--sp needs --tp above 1.*: no layout flags;"),
        (2, {"tp": 2}, True, "--exact does not go with --tp or --cp.*no layout flags; --pp 2$"),
        (1, {"cp": 2}, False, "torchrun --nproc-per-node 2"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(jobs, ranks, flags, exact, message):
    with pytest.raises(InputError, match=message):
        Layout.checked(with_defaults(LayoutOptions, flags), ranks, jobs.model("hybrid"), exact)


def test_a_refused_layout_writes_nothing(jobs, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(InputError, match="--tp 3 does not divide"):
        train(**jobs.options("hybrid"), out=tmp_path / "run", tp=3)
    assert not (tmp_path / "run").exists()


def test_a_world_size_without_torchrun_gets_one_line(jobs, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    recipe = write_recipe(tmp_path, jobs.options("hybrid") | {"out": tmp_path / "run"})
    assert cli.main(["train", str(recipe)]) == 2
    assert "WORLD_SIZE is set, but not by torchrun" in capsys.readouterr().err


@pytest.mark.slow
def test_ranks_that_generate_different_rows_are_refused(tmp_path):
    options = {"model": write_model_files(tmp_path / "model"), "random_weights": True}
    options |= {"data": "reasoning-gym:chain_sum?size=4", "device": "cpu", "out": tmp_path / "run"}
    with Ranks(2, options, prepare=vary_rows_by_rank) as ranks:
        assert ["different rows; set PYTHONHASHSEED" in str(x) for x in ranks.outcomes()] == [
            True
        ] * 2
    assert not (tmp_path / "run").exists()
