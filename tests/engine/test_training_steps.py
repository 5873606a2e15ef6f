"""Whole runs against the same formulas in PyTorch, on the very rows and replies of each step."""

import pytest
import torch
from engine_models import CONFIGS, random_sequences, random_tensors, write_folder
from engine_oracle import load_oracle
from engine_runs import Job
from engine_training_oracle import assert_matches_oracle
from inphase._engine import Row

LENGTHS = [2, 30, 9, 70, 4, 17, 12]
MASKS = [[], [0] * 20 + [1] * 10, [1, 1, 0] * 3, [], [0] * 4, [1] * 5 + [0] * 12, []]
CONVERSATIONS = [Row(*pair) for pair in zip(random_sequences(LENGTHS), MASKS, strict=True)]
PROMPTS = [Row(prompt) for prompt in random_sequences([1, 9, 2, 30, 4, 17])]
SGD = {"optimizer": "sgd", "lr": 0.05}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        # At the usual rate, float32's rounding of the first weights alone moves step 4 by 6e-5.
        ("qwen3.5", {"weight_decay": 0.5, "clip_grad": 1.0, "lr": 1e-3}),
        ("qwen3.5", SGD | {"loss_mean": "sequence", "weight_decay": 0.1, "recompute": "all"}),
        ("llama-biases", {"weight_decay": 0.5, "shuffle": True}),
        ("llama-untied", SGD | {"clip_grad": 0.3}),
        ("llama", SGD | {"clip_grad": 1000.0, "warmup_steps": 3}),
        ("qwen2", {"lr_schedule": "linear", "warmup_steps": 2, "min_lr": 1e-3}),
        ("qwen3", {"lr_schedule": "cosine", "warmup_steps": 1, "min_lr": 1e-3}),
    ],
    ids=str,
)
def test_supervised_steps(zoo, device, tmp_path, name, options):
    job = Job(zoo.folder(name), device, CONVERSATIONS, tmp_path, steps=5, **options).finish()
    assert_matches_oracle(job, zoo.oracle(name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", {"kl_loss_coef": 0.5, "entropy_coef": 0.1, "temperature": 0.8}),
        ("qwen3.5", SGD | {"loss_mean": "sequence", "microbatch_tokens": 8192}),
        ("llama", {"clip_grad": 0.1, "weight_decay": 0.1, "std_normalization": False}),
        ("llama", SGD | {"kl_loss_coef": 0.5, "kl_loss_type": "k1"}),
        ("llama", SGD | {"kl_loss_coef": 0.5, "kl_loss_type": "k2", "loss_mean": "sequence"}),
        ("llama", SGD | {"kl_loss_coef": 0.5, "kl_loss_type": "k3", "temperature": 1.4}),
        ("llama", SGD | {"kl_loss_coef": 0.5, "kl_loss_type": "low_var_kl"}),
        ("qwen3", SGD | {"temperature": 0.6, "top_k": 5, "entropy_coef": 0.3}),
        ("qwen2", SGD | {"top_p": 0.8, "microbatch_tokens": 1}),
    ],
    ids=str,
)
def test_policy_steps(zoo, device, tmp_path, name, options):
    job = Job(zoo.folder(name), device, PROMPTS, tmp_path, algorithm="grpo", **options).finish()
    assert min(job.metric("train/grad_norm")) > 0
    assert_matches_oracle(job, zoo.oracle(name))


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize(
    "options", [{"updates_per_step": 2}, {"updates_per_step": 3, "loss_mean": "sequence"}], ids=str
)
def test_later_updates_are_clipped_asymmetrically(zoo, device, tmp_path, name, options):
    options = options | {"algorithm": "grpo", "batch_size": 6, "lr": 5e-3, "kl_loss_coef": 0.1}
    options["adam_eps"] = 1e-2  # at this rate, a smaller one lets rounding noise move the weights
    clipping = {"eps_clip": 0.05, "eps_clip_high": 0.15}
    job = Job(zoo.folder(name), device, PROMPTS, tmp_path, 2, **clipping, **options).finish()
    assert min(job.metric("train/pg_clipfrac")) > 0.05
    assert_matches_oracle(job, zoo.oracle(name))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"pad_token_id": 5}),
        ("llama-untied", {"pad_token_id": 5}),
        ("llama-untied", {"pad_token_id": -1}),
        ("gemma3", {}),  # its default is 0
        ("gemma3", {"pad_token_id": None}),
    ],
    ids=str,
)
def test_the_padding_token_learns_as_in_transformers(device, tmp_path, name, changes):
    config = CONFIGS[name] | changes
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    rows = [Row([3, 5, 0, 7, 5, 0, 9])]
    job = Job(folder, device, rows, tmp_path / "run", 2, batch_size=1, **SGD).finish()
    assert_matches_oracle(job, load_oracle(folder))


def test_the_token_mean_does_not_favour_a_short_microbatch(zoo, device):
    short, long = random_sequences([2, 4])
    (first,), rest = zoo.load("llama").logprobs([short, long])
    rows = [Row(short), Row(long)]
    job = Job(zoo.folder("llama"), device, rows, steps=1, microbatch_tokens=1).finish()
    assert job.metric("train/loss") == pytest.approx([-(first + sum(rest)) / 4], rel=1e-5)
    assert job.metric("train/loss") != pytest.approx([-(first + sum(rest) / 3) / 2], rel=1e-3)


def test_each_epoch_visits_every_row_once_in_an_order_of_its_own(zoo, device):
    def batches(**options):
        job = Job(zoo.folder("llama"), device, CONVERSATIONS, steps=6, **options).finish()
        return [step.indices for step in job.history]

    assert batches() == [[0, 1, 2], [3, 4, 5], [6]] * 2
    orders = [
        tuple(index for batch in run[first : first + 3] for index in batch)
        for run in (batches(shuffle=True), batches(shuffle=True, seed=1))
        for first in (0, 3)
    ]
    assert [sorted(order) for order in orders] == [list(range(7))] * 4
    assert len(set(orders)) == 4


def test_each_step_and_each_seed_sample_afresh(zoo, device):
    rollouts = set()
    for seed in (0, 1):
        job = Job(zoo.folder("llama"), device, PROMPTS[:1], algorithm="grpo", lr=0.0, seed=seed)
        rollouts |= {str([r.tokens for r in step.replies]) for step in job.finish().history}
    assert len(rollouts) == 6


def test_sgd_updates_a_matrix_of_several_pieces_whole(tmp_path):
    config = CONFIGS["llama"] | {"vocab_size": 530_000, "tie_word_embeddings": False}
    tensors = random_tensors(config)
    folder, tokens = write_folder(tmp_path / "model", config, tensors), [3, 529_999, 7, 524_288, 5]
    options = {"optimizer": "sgd", "lr": 0.1, "weight_decay": 0.5, "batch_size": 1}
    saved = Job(folder, "cpu", [Row(tokens)], tmp_path / "run", 1, **options).finish().saved()

    oracle, ids = load_oracle(folder), torch.tensor([tokens])
    oracle(input_ids=ids, labels=ids).loss.backward()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weight = oracle.get_parameter(name)
        expected = 0.95 * weight.detach() - 0.1 * weight.grad
        torch.testing.assert_close(saved[name], expected, rtol=1e-4, atol=1e-5)
