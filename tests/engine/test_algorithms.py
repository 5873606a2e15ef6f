"""Each estimator, loss and correction against float64: every metric, and where the weights go."""

import pytest
import torch
from engine_models import CONFIGS, random_sequences, random_tensors, write_folder
from engine_runs import Job
from engine_training_oracle import assert_matches_oracle
from inphase._engine import Row

PROMPTS = [Row(prompt) for prompt in random_sequences([1, 9, 2, 30, 4, 17])]
# With plain SGD, the weights' change is the gradient. Later updates have ratios other than 1.
BASE = {"optimizer": "sgd", "lr": 0.05, "batch_size": 4, "updates_per_step": 3}
BASE |= {"eps_clip": 0.05, "eps_clip_high": 0.1, "loss_mean": "sequence"}
WHITENED = {"whiten_advantages": True}
STALE = {"algorithm": "grpo", "sample_ahead": 1}
BOUNDS = {"correction_low": 0.85, "correction_high": 1.15}


@pytest.fixture
def check(zoo, device, tmp_path):
    def run(options, name="llama", in_play=()):
        """`in_play` are the shares that must be neither none nor all, or they would go untested."""
        job = Job(zoo.folder(name), device, PROMPTS, tmp_path / "run", **BASE | options).finish()
        for share in in_play:
            assert any(0.01 < value < 0.99 for value in job.metric(f"train/{share}")), share
        assert_matches_oracle(job, zoo.oracle(name, torch.float64))
        return job

    return run


@pytest.mark.parametrize("microbatch_tokens", [1, 8192])
@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "grpo", "reward_normalization": False},
        {"algorithm": "grpo", "kl_loss_coef": 0.5, "unbiased_kl": True} | WHITENED,
        {"algorithm": "gspo"},
        {"algorithm": "gspo", "loss_mean": "token", "kl_loss_coef": 0.3, "entropy_coef": 0.1},
        {"algorithm": "cispo", "loss_mean": "token"},
        {"algorithm": "rloo"},
        {"algorithm": "rloo", "kl_coef": 0.3, "kl_loss_type": "k1"},
        {"algorithm": "reinforce++", "kl_coef": 0.5, "gamma": 0.9} | WHITENED,
        {"algorithm": "reinforce++-baseline", "kl_coef": 0.5, "kl_loss_type": "k2"} | WHITENED,
    ],
    ids=str,
)
@pytest.mark.mostly_slow(quick=5)
def test_algorithms(check, options, microbatch_tokens):
    check(options | {"microbatch_tokens": microbatch_tokens}, in_play=["pg_clipfrac"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"gamma": 0.9, "gae_lambda": 0.7, "kl_coef": 0.4, "microbatch_tokens": 1}),
        ("qwen3.5", WHITENED | {"loss_mean": "token", "clip_grad": 0.5, "value_clip": 0.01}),
        ("llama-untied", {"optimizer": "adamw", "lr": 3e-3, "lr_schedule": "linear"}),
    ],
    ids=str,
)
def test_ppo(check, name, options):
    critic = {"algorithm": "ppo", "critic_lr": 0.01, "value_clip": 0.05}
    check(critic | options, name, in_play=["value_clipfrac", "pg_clipfrac"])


def test_only_the_critic_learns_while_it_warms_up(check):
    job = check({"algorithm": "ppo", "critic_lr": 0.01, "critic_warmup_steps": 2})
    assert ["train/pg_loss" in step.metrics for step in job.history] == [False, False, True]


def test_dual_clipping(check, zoo, device):
    options = {"algorithm": "grpo", "eps_clip_c": 1.02}
    without = Job(zoo.folder("llama"), device, PROMPTS, **BASE | options | {"eps_clip_c": None})
    assert check(options).metric("train/loss")[0] < without.finish().metric("train/loss")[0] - 1e-4


@pytest.mark.parametrize("algorithm", ["grpo", "gspo"])
@pytest.mark.parametrize(
    ("options", "in_play"),
    [
        ({"use_rollout_logprobs": True}, "pg_clipfrac"),
        ({"correction": "clip"} | BOUNDS, "tis_clipfrac"),
        ({"correction": "mask", "microbatch_tokens": 1} | BOUNDS, "tis_clipfrac"),
        ({"correction": "clip", "correction_normalize": True} | BOUNDS, "tis_clipfrac"),
        (
            {"correction": "mask", "correction_level": "sequence", "correction_low": 0.7},
            "tis_clipfrac",
        ),
        (
            {"correction": "clip", "correction_level": "geometric", "correction_normalize": True}
            | BOUNDS,
            "tis_clipfrac",
        ),
        ({"correction": "clip", "reject": "token", "reject_low": 0.9}, "rejected_ratio"),
        (
            {"correction": "clip", "reject": "geometric", "reject_low": 0.9, "kl_loss_coef": 0.2},
            "rejected_ratio",
        ),
        ({"correction": "clip", "veto_below": 0.7, "entropy_coef": 0.1}, "rejected_ratio"),
        ({"opsm_delta": 0.01}, "opsm_clipfrac"),
    ],
    ids=str,
)
@pytest.mark.mostly_slow(quick=7)
def test_corrections_for_stale_replies(check, algorithm, options, in_play):
    job = check(STALE | {"algorithm": algorithm} | options, in_play=[in_play])
    assert job.metric("rollout/staleness/max") == [0, 1, 1]


@pytest.mark.parametrize(
    "options",
    [{}, STALE | {"correction": "clip", "reject": "token", "reject_low": 0.8} | BOUNDS],
    ids=str,
)
def test_reinforce_is_corrected_from_the_sampler_to_the_present_weights(check, options):
    in_play = ["tis_clipfrac", "rejected_ratio"] if options else []
    check({"algorithm": "grpo", "pg_loss_type": "reinforce"} | options, in_play=in_play)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.8, "entropy_coef": 0.1, "kl_loss_coef": 0.2},
        {"correction": "clip", "microbatch_tokens": 1, "loss_mean": "token"} | BOUNDS,
        {"correction": "mask"} | BOUNDS,
    ],
    ids=str,
)
def test_score_centering(check, options):
    centering = {"algorithm": "grpo", "score_centering": True, "score_centering_top_k": 20}
    job = check(centering | options, in_play=["sc_sampler_head_mass", "sc_train_head_mass"])
    assert all(abs(value) > 1e-3 for value in job.metric("train/sc_correction"))


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "distill"},
        {"algorithm": "distill", "distill_top_k": 30, "temperature": 0.8},
        {"algorithm": "distill", "temperature": 0.8, "top_k": 20, "updates_per_step": 1},
        {"algorithm": "grpo", "distill_coef": 0.3} | WHITENED,
    ],
    ids=str,
)
def test_distillation_from_a_teacher_of_another_family(check, tmp_path, options):
    teacher = write_folder(tmp_path / "big", CONFIGS["qwen3.5"], random_tensors(CONFIGS["qwen3.5"]))
    check(options | {"teacher": teacher, "lr": 0.01})


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
@pytest.mark.parametrize("masks", [False, True])
def test_replies_that_newer_weights_carried_on(check, algorithm, masks):
    options = {"algorithm": algorithm, "over_sampling": 6, "batch_size": 2, "critic_lr": 0.01}
    options |= {"partial_rollout": True, "mask_older_tokens": masks, "correction": "clip"}
    job = check(options | {"max_new_tokens": 30})
    mixed = [s for step in job.history for s in step.samples if len(set(s.versions)) > 1]
    assert mixed
    assert all((0 in sample.loss_mask) == masks for sample in mixed)
