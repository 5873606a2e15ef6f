"""Training at the edges of floating point: tiny updates, huge gaps and non-finite values."""

import math

import pytest
import torch
from engine_models import CONFIGS, EMBEDDING, HEAD, random_sequences, random_tensors, write_folder
from engine_oracle import assert_same_bits, load_oracle, relative_error
from engine_runs import Job
from engine_training_oracle import Trainer, assert_matches_oracle
from inphase._engine import Diverged, InputError, Row

ODD_TOKEN = 95
ROWS = [Row(tokens) for tokens in random_sequences([20, 9, 30], vocabulary=ODD_TOKEN)]
POISONED = Row([1, 2, 3, 4], weights=[1, 1, math.nan, 1])
HYBRID = "wide-qwen3.5"


def movement(weights, start):
    return torch.cat([(weights[name] - value).flatten() for name, value in start.items()])


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("moment_dtype", ["float32", "bfloat16"])
def test_bfloat16_keeps_updates_far_below_its_precision(zoo, device, tmp_path, moment_dtype):
    options = {"dtype": "bfloat16", "moment_dtype": moment_dtype, "lr": 1e-6}
    job = Job(zoo.folder(HYBRID), device, ROWS, tmp_path, steps=4, **options).finish()
    masters = job.saved()
    assert {master.dtype for master in masters.values()} == {torch.float32}

    trainer = Trainer(zoo.oracle(HYBRID), job.options)
    for steps_done, seen in enumerate(job.history):
        trainer.step(steps_done, seen)
    start = dict(zoo.oracle(HYBRID).named_parameters())
    expected = movement(dict(trainer.model.named_parameters()), start)
    # The gradients carry bfloat16's error of a few percent. Rounded weights would lose everything.
    assert relative_error(movement(masters, start), expected) < 0.1
    rounded = {name: master.bfloat16().float() for name, master in masters.items()}
    assert relative_error(movement(rounded, start), expected) > 0.9


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("name", [HYBRID, "wide-qwen3"])
def test_bfloat16_samples_from_the_weights_that_it_just_updated(zoo, device, name):
    options = {"dtype": "bfloat16", "kl_loss_coef": 0.01, "lr": 1e-2, "max_new_tokens": 20}
    job = Job(zoo.folder(name), device, ROWS, algorithm="grpo", **options).finish()
    assert job.metric("train/kl_loss")[0] < 1e-3
    assert job.metric("train/kl_loss")[-1] > 0.1
    assert max(job.metric("train/train_rollout_logprob_abs_diff")) < 0.03


@pytest.mark.usefixtures("kernels_only")
def test_score_centering_in_bfloat16(device, tmp_path):
    """Only the head learns, so that a step may be large without the two runs drifting apart."""
    config = CONFIGS["wide-qwen3"] | {"tie_word_embeddings": False}
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    options = {"algorithm": "grpo", "pg_loss_type": "reinforce", "score_centering_top_k": 20}
    options |= {"optimizer": "sgd", "lr": 3.0, "clip_grad": 0, "steps": 1, "updates_per_step": 2}
    options |= {"dtype": "bfloat16", "train_only": ["lm_head"], "temperature": 0.8}
    ours, theirs = [], []
    for centers in (True, False):
        out = tmp_path / str(centers)
        job = Job(folder, device, ROWS[:2], out, score_centering=centers, **options).finish()
        trainer = Trainer(load_oracle(folder), job.options)
        trainer.model.model.requires_grad_(False)
        trainer.step(0, job.history[0])
        ours.append(job.saved()[HEAD])
        theirs.append(trainer.model.get_parameter(HEAD))
    assert relative_error(ours[0] - ours[1], theirs[0] - theirs[1]) < 0.1


def test_a_non_finite_step_is_reported_and_changes_nothing(zoo, device, tmp_path):
    folder = zoo.folder("qwen3.5")
    options = {"batch_size": 1, "save_every": 1, "weight_decay": 0.1}
    rows = [ROWS[0], POISONED, ROWS[1]]
    job = Job(folder, device, rows, tmp_path / "with", **options).finish()
    assert job.metric("train/skipped") == [0, 1, 0]
    for file in ("weights", "optimizer"):
        assert_same_bits(job.saved(file, step=2), job.saved(file, step=1))

    spared = Job(folder, device, ROWS[:2], tmp_path / "without", steps=2, **options).finish()
    torch.testing.assert_close(job.saved(), spared.saved(), rtol=0, atol=1e-5)


@pytest.mark.usefixtures("kernels_only")
@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_a_non_finite_step_is_skipped_in_bfloat16(zoo, device, tmp_path, algorithm):
    options = {"dtype": "bfloat16", "algorithm": algorithm, "save_every": 1}
    job = Job(zoo.folder(HYBRID), device, [POISONED], tmp_path, steps=2, **options)
    job.loss = lambda samples, rewards, known: (known["current_log_probs"].sum() * math.nan, {})
    with pytest.raises(Diverged, match="not been finite since step 1"):
        job.run()
    assert job.metric("train/skipped") == [1, 1]
    assert_same_bits(job.saved(step=1), random_tensors(CONFIGS[HYBRID]))


@pytest.mark.parametrize("estimator", ["k3", "low_var_kl"])
def test_a_policy_far_below_its_reference_has_finite_gradients(zoo, device, estimator):
    """The first update is so violent that the second sees log-probs in the minus hundreds."""
    violent = {"optimizer": "sgd", "lr": 300.0, "updates_per_step": 2}
    kl = {"kl_loss_coef": 0.1, "kl_loss_type": estimator}
    job = Job(zoo.folder("llama"), device, ROWS, steps=1, algorithm="grpo", **violent, **kl)
    metrics = job.finish().history[0].metrics
    assert metrics["train/ppo_kl"] > 100
    assert metrics["train/skipped"] == 0
    assert all(map(math.isfinite, metrics.values()))
    assert estimator == "k3" or metrics["train/kl_loss"] <= 10 / 2 + 1e-4


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
def test_an_impossible_token_outside_the_mask_affects_nothing(device, tmp_path, algorithm):
    config = CONFIGS["llama-untied"]
    tensors = random_tensors(config)
    tensors[EMBEDDING][:, 0] = 8  # keeps this feature positive to the last layer
    tensors[HEAD][ODD_TOKEN, 0] = -1e10
    folder = write_folder(tmp_path / "model", config, tensors)
    rows = [Row([1, ODD_TOKEN, 2, 3, 4], [0, 0, 1, 1, 1])]
    options = {"algorithm": algorithm, "kl_loss_coef": 0.5, "entropy_coef": 0.1}
    job = Job(folder, device, rows, tmp_path / "out", **options).finish()
    assert job.engine.model.logprobs([rows[0].tokens])[0][0] < -1e10
    assert_matches_oracle(job, load_oracle(folder))


def test_a_step_without_targets_has_no_loss_and_no_gradient(zoo, device):
    job = Job(zoo.folder("llama"), device, [Row([1]), Row([1, 2], [1, 0])], steps=1).finish()
    assert (job.metric("train/loss"), job.metric("train/grad_norm")) == ([0], [0])


@pytest.mark.parametrize("reward", [0.0, 0.1, 1e12 / 3])
def test_equal_rewards_give_no_gradient(zoo, device, reward):
    job = Job(zoo.folder("llama"), device, ROWS, steps=1, algorithm="grpo", group_size=7)
    job.rewards = lambda indices, replies: [reward] * len(replies)
    assert job.finish().metric("rollout/zero_std/ratio") == [1]
    assert job.metric("train/grad_norm") == [0]


def test_a_verdict_must_have_a_reward_for_each_reply(zoo, device):
    job = Job(zoo.folder("llama"), device, ROWS, algorithm="grpo")
    job.rewards = lambda indices, replies: [0.0]
    with pytest.raises(InputError, match="1 rewards for 3 replies"):
        job.run()


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_a_reply_without_a_reward_is_no_baseline_and_no_target(zoo, device, algorithm):
    def run(rewards):
        job = Job(zoo.folder("llama"), device, ROWS, steps=1, algorithm=algorithm)
        job.rewards = lambda indices, replies: rewards
        return job.finish()

    job = run([2.0, math.nan, 2.0])
    assert (job.metric("rollout/raw_reward"), job.metric("train/grad_norm")) == ([2], [0])
    job = run([2.0, math.nan, 1.0])
    assert [any(sample.loss_mask) for sample in job.history[0].samples[:3]] == [True, False, True]
    assert 0 < job.metric("train/grad_norm")[0] < math.inf
