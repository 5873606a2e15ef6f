"""A run that diverges or has no gradient says why, and keeps its last sound state."""

import math

import inphase
import pytest
from edge_support import parity, saved, snapshot, weights
from inphase._engine import Diverged


@pytest.mark.parametrize("lr", [1e9, 1e4, 30])
@pytest.mark.parametrize("how", [{"algorithm": "sft"}, {"reward": parity}], ids=["sft", "grpo"])
def test_a_run_that_diverges_stops_and_keeps_its_sound_state(job, how, lr, tmp_path):
    job |= how | {"save_every": 1, "keep_checkpoints": 1}
    inphase.train(**job)
    before = snapshot(job["out"] / "checkpoints"), snapshot(job["out"] / "model")
    with pytest.raises(Diverged, match=r"diverged by step 3: .*checkpoint of step 2 is kept"):
        inphase.train(**job | {"steps": 20, "lr": lr})
    assert (snapshot(job["out"] / "checkpoints"), snapshot(job["out"] / "model")) == before

    inphase.train(**job | {"steps": 4})
    inphase.train(**job | {"steps": 4, "out": tmp_path / "unbroken"})
    assert weights(job["out"] / "model") == weights(tmp_path / "unbroken/model")


@pytest.mark.parametrize("steps", [1, 20])
def test_a_run_that_diverges_at_once_exits_with_an_error_and_no_model(sft, cli, steps):
    status, _, errors = cli("train", **sft | {"steps": steps, "lr": 1e9, "save_every": 2})
    assert status == 1
    assert "inphase: error: the run has diverged" in errors and "the trained model" not in errors
    assert not saved(sft["out"]) and not (sft["out"] / "model").exists()


def test_a_spike_that_lasts_stops_the_run_and_one_that_passes_does_not(sft, tmp_path):
    inphase.train(**sft | {"steps": 40, "lr": 1e-2})
    sft |= {"model": sft["out"] / "model", "steps": 20}
    passing = inphase.train(**sft | {"out": tmp_path / "passing", "lr": 0.1})
    first, *later = (step["train/loss"] for step in passing)
    assert max(later) > first + 3 > later[-1]

    erasing = {"out": (out := tmp_path / "lasting"), "lr": 1e-2, "weight_decay": 90}
    with pytest.raises(Diverged, match=r"has stayed up for 5 steps\. Nothing was saved"):
        inphase.train(**sft | erasing, save_every=2)
    assert not saved(out) and not (out / "model").exists()


def test_updates_that_keep_failing_stop_the_run_and_prune_nothing(job):
    calls = []

    def loss(args, batch, logits, reducer):
        calls.append(1)
        total = sum(each.sum() for each in logits.log_probs)
        return total * (math.nan if calls[2:] else 1), {}

    with pytest.raises(Diverged, match=r"by step 7: .* not been finite since step 3"):
        inphase.train(**job | {"steps": 20}, reward=parity, loss_hook=loss, save_every=2)
    assert saved(job["out"]) == ["step-000002", "step-000004", "step-000006"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": lambda sample: 0}, "cut off; raise --max-new-tokens"),
        ({"reward": lambda sample: 0, "entropy_coef": 0.1}, "the same reward (0)"),
        ({"reward": lambda sample: 1, "stop_token_ids": list(range(288))}, "too easy"),
    ],
)
def test_a_run_without_gradient_says_why(job, capsys, options, cause):
    inphase.train(**job | {"steps": 11, "batch_size": 2, "group_size": 4} | options)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "no gradient" in line]
    assert line.startswith("step 10: no gradient for 10 steps") and cause in line


def test_a_run_that_learns_is_not_told_so(job, capsys):
    inphase.train(**job | {"steps": 11}, reward=parity)
    assert "no gradient" not in capsys.readouterr().err
