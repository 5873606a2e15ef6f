"""TRL's own trainer takes the same steps on the same replies."""

from unittest.mock import MagicMock

import datasets
import pytest
import torch
import transformers
import trl
from edge_support import byte_tokenizer
from engine_models import random_sequences
from engine_oracle import load_oracle, relative_error
from engine_runs import Job
from inphase._engine import Row
from torch.nn.utils.rnn import pad_sequence
from trl.experimental.iw_opd import IWOPDTrainer

PROMPTS = [Row(prompt) for prompt in random_sequences([6] * 8)]
OURS = {"algorithm": "grpo", "optimizer": "sgd", "lr": 0.05, "batch_size": 4, "sample_ahead": 1}
OURS |= {"updates_per_step": 2, "std_normalization": False, "eps_clip": 0.05, "eps_clip_high": 0.1}
THEIRS = {"loss_type": "dapo", "epsilon": 0.05, "epsilon_high": 0.1}
THEIRS |= {"use_bias_correction_kl": False}
BOUNDS = {"correction_low": 0.85, "correction_high": 1.15}


def corrected(mode):
    bounds = {"clip_min": 0.85, "clip_max": 1.15, "mode": mode, "correction": True}
    return {f"vllm_importance_sampling_{name}": value for name, value in bounds.items()}


def make_trainer(folder, out, settings):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )
    config = trl.GRPOConfig(out, use_cpu=True, bf16=False, report_to=[], **settings)
    config.gradient_checkpointing, config.beta = False, 0  # the batches bring the reference
    rows = datasets.Dataset.from_list([{"prompt": "unused"}])
    trainer = trl.GRPOTrainer(
        load_oracle(folder), lambda **_: [], config, rows, processing_class=tokenizer
    )
    # This only turns the correction on. The replies are ours.
    trainer.use_vllm = "vllm_importance_sampling_mode" in settings
    trainer.beta = settings.get("beta", 0)
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@torch.no_grad()
def batch_of(samples, advantages, model, reference):
    def padded(values):
        return pad_sequence([torch.tensor(values(each)) for each in samples], batch_first=True)

    prompts, replies = padded(lambda s: s.prompt), padded(lambda s: s.reply.tokens)
    mask = padded(lambda s: s.loss_mask)

    def logprobs(of):
        logits = of(torch.cat([prompts, replies], 1)).logits[:, prompts.size(1) - 1 : -1]
        return logits.log_softmax(-1).gather(2, replies[..., None])[..., 0]

    return {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": replies,
        "completion_mask": mask,
        "num_items_in_batch": mask.sum(),
        "advantages": advantages,
        "old_per_token_logps": logprobs(model),
        "ref_per_token_logps": logprobs(reference),
        "sampling_per_token_logps": padded(lambda s: s.reply.logprobs),
    }


def assert_same_changes(job, model, start):
    weights = job.saved()
    for name, before in start.named_parameters():
        assert relative_error(weights[name] - before, model.get_parameter(name) - before) < 1e-3


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"loss_mean": "sequence", "kl_loss_coef": 0.3}, {"loss_type": "grpo", "beta": 0.3}),
        ({"kl_loss_coef": 0.3, "unbiased_kl": True}, {"beta": 0.3, "use_bias_correction_kl": True}),
        ({"entropy_coef": 0.2}, {"entropy_coef": 0.2}),
        ({"eps_clip_c": 1.15}, {"delta": 1.15}),
        (
            {"algorithm": "gspo", "loss_mean": "sequence"},
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        ),
        ({"algorithm": "cispo", "eps_clip": 1.0}, {"loss_type": "cispo", "epsilon_high": 1.1}),
        ({"correction": "clip"} | BOUNDS, corrected("token_truncate")),
        ({"correction": "mask"} | BOUNDS, corrected("token_mask")),
        (
            {"correction": "mask", "correction_level": "sequence"} | BOUNDS,
            corrected("sequence_mask"),
        ),
        ({"opsm_delta": 0.01, "sample_ahead": 0}, {"off_policy_mask_threshold": 0.01}),
    ],
    ids=str,
)
def test_steps_match_trl(zoo, device, tmp_path, ours, theirs):
    folder, start = zoo.folder("llama"), zoo.oracle("llama")
    job = Job(folder, device, PROMPTS, tmp_path / "ours", 2, **OURS | ours).finish()
    trainer = make_trainer(folder, str(tmp_path / "theirs"), THEIRS | theirs)
    model = trainer.model.train()
    optimizer = torch.optim.SGD(model.parameters(), OURS["lr"])
    for step in job.history:
        rewards = torch.tensor(step.rewards).view(4, -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
        halves = slice(0, 6), slice(6, 12)
        losses = []
        for batch in [batch_of(step.samples[h], advantages[h], model, start) for h in halves]:
            losses.append(trainer.compute_loss(model, batch))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        assert step.metrics["train/loss"] == pytest.approx(sum(losses).item() / 2, 1e-4, 1e-5)
    assert_same_changes(job, model, start)


def test_distillation_matches_trl(zoo, device, tmp_path):
    """Without its weights by position, TRL's sampled-token loss has the gradient of ours."""
    folder, start = zoo.folder("llama"), zoo.oracle("llama")
    options = {"algorithm": "distill", "teacher": zoo.folder("llama-biases"), "optimizer": "sgd"}
    job = Job(folder, device, PROMPTS, tmp_path, 2, lr=0.01, **options).finish()
    trainer = MagicMock(temperature=1.0, iw_opd_gamma=0.0, iw_opd_epsilon=1e-8)
    model = load_oracle(folder)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in job.history:
        batch = batch_of(step.samples, None, model, zoo.oracle("llama-biases"))
        prompts, replies = batch["prompt_ids"], batch["completion_ids"]
        logits = model(torch.cat([prompts, replies], 1)).logits[:, prompts.size(1) - 1 : -1]
        labels = replies.masked_fill(batch["completion_mask"] == 0, -100)
        taught = batch["ref_per_token_logps"]
        optimizer.zero_grad()
        IWOPDTrainer._compute_iw_opd_loss(trainer, logits, replies, labels, taught).backward()
        optimizer.step()
    assert_same_changes(job, model, start)
