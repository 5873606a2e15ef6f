"""Resuming under other layouts, and what follows a stop, a failure or a crash."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from edge_support import read_metrics, write_rows
from engine_models import random_tensors, read_tensors, write_folder
from inphase import _engine
from parallel_checks import assert_same_training, parse_layout, read_whole
from parallel_ranks import Ranks, failing_reward, stalling_reward, train


def saved_step(out):
    checkpoint = _engine.latest_checkpoint(str(out))
    return checkpoint.step if checkpoint else 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("job", ["hybrid", "hybrid grpo lora"])
@pytest.mark.slow
def test_any_layout_resumes_from_any_other(jobs, job, tmp_path):
    options = jobs.options(job) | {"eval_data": None}
    options |= {"adam_beta1": 0.9, "shuffle": True, "warmup_steps": 3}
    train(1, options | {"out": tmp_path / "alone"})
    train(8, options | {"out": tmp_path / "saved", "tp": 2, "pp": 2, "fsdp": True, "steps": 1})
    for layout in ("dp1", "dp3", "tp4+sp", "cp2+pp3"):
        out = shutil.copytree(tmp_path / "saved", tmp_path / layout)
        ranks, flags = parse_layout(layout)
        train(ranks, options | flags | {"out": out})
        assert_same_training(out, tmp_path / "alone", steps=(2, 3))


@pytest.mark.slow
def test_two_ranks_keep_the_best_step_the_held_out_replies_and_the_prompts_of_one(jobs, tmp_path):
    def kept(run):
        held_out = {path.name: path.read_text() for path in (run / "held-out").iterdir()}
        lines = [x for path in (run / "prompts").iterdir() for x in path.read_text().splitlines()]
        return os.listdir(run / "best"), held_out, sorted(lines)

    options = jobs.options("hybrid grpo weighted") | {"save_every": 0, "keep_checkpoints": 1}
    options |= {"eval_every": 1, "keep_best": "held_out"}
    for ranks in (1, 2):
        train(ranks, options | {"out": tmp_path / str(ranks)})
    assert kept(tmp_path / "2") == kept(tmp_path / "1")
    assert len(os.listdir(tmp_path / "2/prompts")) == 2
    assert _engine.read_checkpoint(str(next((tmp_path / "2/best").iterdir()))).step


@pytest.mark.slow
def test_a_moved_reference_resumes_under_another_layout(jobs, tmp_path):
    options = jobs.options("hybrid grpo moving") | {"eval_data": None, "ref_update_every": 3}
    train(1, options | {"out": tmp_path / "alone", "steps": 5})
    train(4, options | {"out": tmp_path / "run", "tp": 2, "fsdp": True, "steps": 4})
    train(4, options | {"out": tmp_path / "run", "pp": 2, "steps": 5})
    assert_same_training(tmp_path / "run", tmp_path / "alone", steps=(5,))


@pytest.mark.slow
def test_experts_and_the_grouped_projection_resume_under_other_layouts(jobs, tmp_path):
    """Three replicas cut the projection's 40 rows at 16 and 32, inside its groups of 20."""
    config = json.loads(Path(jobs.model("deepseek-v4"), "config.json").read_text())
    config["o_lora_rank"] = 20
    model = write_folder(tmp_path / "model", config, random_tensors(config))
    options = jobs.options("deepseek-v4 aux") | {"model": model, "eval_data": None, "steps": 2}
    train(1, options | {"out": tmp_path / "alone"})
    train(6, options | {"out": tmp_path / "saved", "pp": 2, "steps": 1})
    for layout in ("dp2+tp2+ep4", "pp3"):
        out = shutil.copytree(tmp_path / "saved", tmp_path / layout)
        ranks, flags = parse_layout(layout)
        train(ranks, options | flags | {"out": out})
        assert_same_training(out, tmp_path / "alone", steps=(2,))


def test_each_rank_writes_about_its_share(jobs, tmp_path):
    train(4, jobs.options("hybrid") | {"out": tmp_path, "tp": 2, "keep_checkpoints": 2})
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-000002", "step-000003"]
    sizes = [file.stat().st_size for file in tmp_path.glob("checkpoints/*3/weights-*")]
    assert len(sizes) == 4
    assert max(sizes) < 0.35 * sum(sizes)


def test_a_missing_file_of_pieces_is_named_by_all_ranks(jobs, tmp_path):
    options = jobs.options("hybrid") | {"out": tmp_path}
    train(2, options | {"steps": 1})
    (tmp_path / "checkpoints/step-000001/weights-00001.safetensors").unlink()
    with Ranks(2, options) as ranks:
        for failure in ranks.outcomes():
            assert failure.kind == "InputError"
            assert "weights-00001.safetensors" in failure.message


def test_all_ranks_pass_over_a_checkpoint_of_which_one_file_is_damaged(jobs, tmp_path):
    options = jobs.options("hybrid") | {"out": tmp_path / "run", "eval_data": None, "pp": 2}
    train(2, options | {"steps": 2})
    path = tmp_path / "run/checkpoints/step-000002/weights-00001.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with Ranks(2, options | {"lr": 1e9}) as ranks:
        for failure in ranks.outcomes():
            assert failure.kind == "Diverged"
            assert "checkpoint of step 1 is kept" in failure.message
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == [
        "damaged-step-000002",
        "step-000001",
    ]
    train(2, options | {"pp": 1, "save_every": 0, "save_minutes": 1e-9})
    train(1, options | {"pp": 1, "out": tmp_path / "alone"})
    assert_same_training(tmp_path / "run", tmp_path / "alone", steps=(3,))


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(jobs, device, tmp_path):
    if device != "cpu":
        pytest.skip("only a CPU repeats its bits without --exact")
    # Saving takes much of each step, so many kills land in a save.
    options = jobs.options("hybrid") | {"tp": 2, "steps": 40, "batch_size": 2, "eval_data": None}
    options["keep_checkpoints"] = 2
    train(4, options | {"out": tmp_path / "unbroken"})
    out, rng = tmp_path / "killed", random.Random(0)
    for attempt in range(6):
        reached = saved_step(out)
        with Ranks(4, options | {"out": out}):
            wait_until(lambda step=reached: any(out.glob(f"checkpoints/step-{step + 1:06}")))
            if attempt % 2 == 0:
                wait_until(lambda: any(out.glob("checkpoints/.inphase-partial-new*")))
            time.sleep(rng.uniform(0, 0.1) if attempt % 2 else 0)
        assert reached < saved_step(out) < 40
    train(4, options | {"out": out})
    actual, expected = (read_tensors(tmp_path / name / "model") for name in ("killed", "unbroken"))
    assert [name for name, x in expected.items() if not torch.equal(x, actual[name])] == []
    assert [entry["step"] for entry in read_metrics(out)] == list(range(1, 41))


AS_IF_FILLED_AFTER_THE_CHECK = """
import runpy, inphase.training.job
inphase.training.job.require_disk_room = lambda *_: None
runpy.run_module("inphase", run_name="__main__")
"""
FILL_THE_DISK = """
set -e; disk=$1; shift
mount -t tmpfs -o size=8m none "$disk"
"$@" --steps=1
cat /dev/zero > "$disk/filler" || true
truncate --size=-60k "$disk/filler"
if "$@"; then exit 9; fi
ls "$disk/run/checkpoints"
rm "$disk/filler"
"$@"
cp -r "$disk/run" "$disk.copy"
"""


@pytest.mark.slow
def test_a_run_resumes_after_its_disk_was_really_full(jobs, tmp_path):
    isolated = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("cannot make a mount namespace here")
    (disk := tmp_path / "disk").mkdir()
    options = jobs.options("hybrid") | {"eval_data": None}
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps(options | {"out": disk / "run"}, default=str))
    job = [sys.executable, "-c", AS_IF_FILLED_AFTER_THE_CHECK, "train", recipe]
    result = subprocess.run(
        [*isolated, "bash", "-c", FILL_THE_DISK, "fill", disk, *job], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert re.search("inphase: error: .*No space left", result.stderr)
    assert result.stdout.split() == ["step-000001"]
    train(1, options | {"out": tmp_path / "alone"})
    assert_same_training(tmp_path / "disk.copy", tmp_path / "alone", steps=(2, 3))


def leave_little_room_on_the_last_rank():
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.slow
def test_a_save_that_one_rank_has_no_room_for_leaves_the_last_checkpoint(jobs, tmp_path):
    options = jobs.options("hybrid") | {"out": tmp_path / "run", "eval_data": None}
    train(2, options | {"steps": 1})
    with Ranks(2, options | {"keep_checkpoints": 1}, leave_little_room_on_the_last_rank) as ranks:
        for failure in ranks.outcomes():
            assert "on rank 1: cannot write" in failure.message
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000001"]

    train(2, options)
    train(1, options | {"out": tmp_path / "alone"})
    assert_same_training(tmp_path / "run", tmp_path / "alone", steps=(2, 3))


def test_a_reward_that_fails_on_one_rank_stops_all_with_its_message(jobs, tmp_path):
    flag = tmp_path / "flag"
    rows = [{"input_ids": [n, n + 1], "metadata": {"flag": str(flag)}} for n in range(8)]
    options = jobs.options("hybrid grpo") | {
        "data": write_rows(tmp_path / "rows.jsonl", rows),
        "eval_data": None,
        "out": tmp_path / "run",
        "reward": failing_reward,
        "batch_size": 4,
        "steps": 10_000,
        "save_every": 0,
        "tp": 2,
    }
    with Ranks(4, options) as ranks:
        wait_until((tmp_path / "run/metrics.jsonl").exists)
        flag.touch()
        for failure in ranks.outcomes():
            assert failure.kind == "InputError"
            assert "on rank 2" in failure.message
            assert "no grader" in failure.message
    assert saved_step(tmp_path / "run") == len(read_metrics(tmp_path / "run")) > 0


def test_a_cache_that_is_too_small_on_one_stage_stops_all_ranks(jobs, tmp_path):
    """Only the first stage has an attention layer, and so pages."""
    options = {"out": tmp_path, "pp": 2, "cache_gib": 2e-5, "eval_data": None}
    with Ranks(4, jobs.options("hybrid grpo") | options) as ranks:
        for failure in ranks.outcomes():
            assert failure.kind == "InputError"
            assert "on rank 0: the longest sequence needs" in failure.message


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.mostly_slow(quick=1)
def test_a_signal_to_any_rank_saves_the_run(jobs, rank, tmp_path):
    options = {"out": tmp_path, "steps": 10_000, "save_every": 0, "pp": 2, "fsdp": True}
    with Ranks(4, jobs.options("hybrid grpo") | options) as ranks:
        wait_until((tmp_path / "metrics.jsonl").exists)
        os.kill(ranks.processes[rank].pid, signal.SIGINT)
        assert [failure.kind for failure in ranks.outcomes()] == ["KeyboardInterrupt"] * 4
    assert saved_step(tmp_path) == len(read_metrics(tmp_path))
    assert read_whole(tmp_path, saved_step(tmp_path), "weights")


@pytest.mark.slow
def test_the_others_give_up_on_a_stalled_rank_name_the_collective_and_end_it(jobs, tmp_path):
    options = {"out": tmp_path, "reward": stalling_reward, "eval_data": None}
    with Ranks(3, jobs.options("hybrid grpo") | options) as ranks:
        for rank in (0, 2):
            failure = ranks.outcome(rank, timeout=40)
            assert failure.kind == "RanksLost"
            assert "all-gather of messages in the group 'world'" in failure.message
        ranks.processes[1].join(timeout=40)
        assert ranks.processes[1].exitcode == 1
