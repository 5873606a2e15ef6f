"""The names of the metrics, and the copies that TensorBoard and Weights & Biases get."""

import re
import shutil
import struct

import inphase
import pytest
from edge_support import ROOT, flags, parity, read_metrics, run_python
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# Users' dashboards and scripts read these, so none may go.
OF_ANY_STEP = """
    step train/loss train/grad_norm train/lr-pg_0 train/skipped perf/step_time
    perf/actor_train_time perf/actor_train_tok_per_s perf/recomputed_blocks_ratio
"""
OF_SAMPLING = """
    rollout/raw_reward rollout/rewards rollout/advantages rollout/returns rollout/log_probs
    rollout/response_len/mean rollout/response_len/median rollout/response_len/min
    rollout/response_len/max rollout/truncated_ratio rollout/repetition_frac
    rollout/zero_std/ratio rollout/zero_std/all_zero_percentage rollout/zero_std/all_one_percentage
    rollout/staleness/mean rollout/staleness/max rollout/reward_failures rollout/reward_retries
    passrate/pass@1 passrate/pass@2
    train/pg_loss train/pg_clipfrac train/ppo_kl train/entropy_loss
    train/train_rollout_logprob_abs_diff
    perf/rollout_time perf/reward_time perf/log_probs_time perf/train_time perf/train_wait_time
    perf/wait_time_ratio perf/tokens_per_gpu_per_sec
"""
CASES = [
    ({}, ""),
    ({"reward": lambda sample: 0.5}, "rollout/zero_std/count_0.5"),
    ({"kl_loss_coef": 0.1}, "train/kl_loss rollout/ref_log_probs"),
    (
        {"correction": "clip", "opsm_delta": 0.1},
        "train/tis train/tis_abs train/tis_clipfrac train/ois train/rejected_ratio "
        "train/opsm_clipfrac",
    ),
    (
        {"algorithm": "ppo", "kl_coef": 0.1},
        "train/value_loss train/value_clipfrac train/critic-grad_norm train/critic-lr-pg_0 "
        "rollout/values rollout/kl rollout/ref_log_probs perf/critic_train_time",
    ),
    ({"teacher": "model"}, "train/opd_reverse_kl"),
    ({"over_sampling": 5}, "rollout/discarded_groups"),
    (
        {"sample_ahead": 1, "max_staleness": 1},
        "rollout/buffered_groups rollout/restarted_groups "
        "train/tis train/tis_abs train/tis_clipfrac train/ois train/rejected_ratio",
    ),
    (
        {"eval_data": "data"},
        "eval/sums eval/sums-truncated_ratio eval/sums-response_len "
        "eval/before/sums eval/before/sums-truncated_ratio eval/before/sums-response_len",
    ),
]


@pytest.mark.parametrize(("options", "more"), CASES)
def test_the_names_of_the_metrics(job, options, more):
    options = {name: job.get(value, value) for name, value in options.items()}
    usual = {"steps": 1, "group_size": 2, "reward": lambda sample: sample.index % 2}
    inphase.train(**job | usual | options)
    (step,) = read_metrics(job["out"])
    assert set(step) == set(f"{OF_ANY_STEP} {OF_SAMPLING} {more}".split())


def test_the_names_of_supervised_metrics(job):
    assert set(inphase.train(**job, algorithm="sft")[0]) == {
        *OF_ANY_STEP.split(),
        "train/entropy_loss",
    }


def test_the_manual_explains_each_metric():
    manual = (ROOT / "docs" / "metrics.md").read_text()
    names = " ".join([OF_ANY_STEP, OF_SAMPLING, *(more for _, more in CASES)]).split()
    endings = {re.sub(r".*/|sums|[\d.]+$", "", name) for name in names}
    assert [ending for ending in endings if ending not in manual] == []


def test_tensorboard_reads_every_metric_across_a_resume(job, sums):
    for steps in (2, 3):
        inphase.train(**job | {"steps": steps}, reward=parity, eval_data=sums)
    board = EventAccumulator(str(job["out"] / "tensorboard")).Reload()
    seen = {(tag, e.step): e.value for tag in board.Tags()["scalars"] for e in board.Scalars(tag)}
    logged = read_metrics(job["out"])
    expected = {(name, s["step"]): x for s in logged for name, x in s.items() if name != "step"}
    assert seen == pytest.approx(expected, rel=1e-6)


def test_tensorboard_forgets_steps_that_are_run_again(job):
    inphase.train(**job | {"steps": 3}, reward=parity, save_every=1, keep_checkpoints=0)
    for name in ("model", "checkpoints/step-000002", "checkpoints/step-000003"):
        shutil.rmtree(job["out"] / name)
    inphase.train(**job, reward=parity)
    board = EventAccumulator(str(job["out"] / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 2]
    assert len(list((job["out"] / "replies").iterdir())) == 2


def records_of(log):
    """Its small records: after a header, each has a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place = log.read_bytes(), 7
    while place < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        assert kind == 1
        yield Record.FromString(data[place + 7 : place + 7 + length])
        place += 7 + length


def name_in(log):
    return next(each.run.display_name for each in records_of(log) if each.HasField("run"))


def steps_in(log):
    items = [item for each in records_of(log) for item in each.history.item]
    return [int(item.value_json) for item in items if "step" in (item.key, *item.nested_key[:1])]


@pytest.mark.slow
def test_weights_and_biases_gets_the_steps_under_one_id(job, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for steps in (1, 2):
        words = flags(**job | {"steps": steps}, reward="exact", wandb_project="trial")
        words += ["--wandb-name=second try"] * (steps == 2)
        words.append('--hook-args={"key": "s3cr3t"}')
        result = run_python("-m", "inphase", "train", *words, env=offline)
        assert result.returncode == 0, result.stderr
    logs = sorted(job["out"].glob("wandb/offline-run-*/*.wandb"))
    assert [(name_in(log), steps_in(log)) for log in logs] == [("run", [1]), ("second try", [2])]
    assert {log.name for log in logs} == {f"run-{(job['out'] / 'wandb-id').read_text()}.wandb"}
    assert [b"rollout/raw_reward" in log.read_bytes() for log in logs] == [True, True]
    files = [path for path in job["out"].rglob("*") if path.is_file()]
    assert [path for path in files if b"s3cr3t" in path.read_bytes()] == []
