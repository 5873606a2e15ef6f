"""SFT and GRPO in plain PyTorch on a transformers model, replaying the steps of a finished job."""

import copy
import math
from collections import defaultdict

import pytest
import torch
from engine_oracle import distribution, joined, next_token_logits, pick, sequence_logprobs

METRIC_TOLERANCE = {"rel": 1e-4, "abs": 1e-5}
UPDATE_TOLERANCE = 1e-3  # of the distance travelled, over several steps that feed each other

KL_ESTIMATORS = {
    "k1": lambda gap: gap,
    "k2": lambda gap: gap**2 / 2,
    "k3": lambda gap: (-gap).exp() - 1 + gap,
    "low_var_kl": lambda gap: ((-gap).exp() - 1 + gap).clamp(-10, 10),
}


def learning_rate(options, steps_done):
    if steps_done < options.warmup_steps:
        return options.lr * (steps_done + 1) / options.warmup_steps
    progress = (steps_done - options.warmup_steps) / (options.steps - options.warmup_steps)
    share = {"constant": 1, "linear": 1 - progress, "cosine": math.cos(progress * math.pi / 2) ** 2}
    return options.min_lr + (options.lr - options.min_lr) * share[options.lr_schedule]


def make_optimizer(model, options):
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in [(True, options.weight_decay), (False, 0.0)]
    ]
    if options.optimizer == "sgd":
        return torch.optim.SGD(groups)
    betas = (options.adam_beta1, options.adam_beta2)
    return torch.optim.AdamW(groups, betas=betas, eps=options.adam_eps)


class Trainer:
    def __init__(self, start, options):
        self.start = start
        self.model = copy.deepcopy(start)
        self.options = options
        self.optimizer = make_optimizer(self.model, options)

    def step(self, steps_done, seen):
        rate = learning_rate(self.options, steps_done)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        take = self.supervised_step if self.options.algorithm == "sft" else self.policy_step
        return take(seen) | {"train/lr-pg_0": rate, "train/skipped": 0}

    def mean(self, per_sequence):
        if self.options.loss_mean == "token":
            return torch.cat(per_sequence).mean()
        return torch.stack([x.sum() / max(len(x), 1) for x in per_sequence]).mean()

    def update(self, terms):
        """`terms` has, for each metric, each sequence's per-token values."""
        means = {name: self.mean(values) for name, values in terms.items()}
        self.optimizer.zero_grad()
        means["train/loss"].backward()
        limit = self.options.clip_grad or math.inf
        means["train/grad_norm"] = torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)
        self.optimizer.step()
        return {name: value.item() for name, value in means.items()}

    def supervised_step(self, seen):
        logprobs = sequence_logprobs(self.model, [row.tokens for row in seen.rows])
        losses = [
            -values[torch.tensor(row.loss_mask[1:]) > 0] if row.loss_mask else -values
            for values, row in zip(logprobs, seen.rows, strict=True)
        ]
        return self.update({"train/loss": losses})

    def policy_step(self, seen):
        options = self.options
        rewards = torch.tensor(seen.rewards, dtype=torch.double).view(-1, options.group_size)
        advantages = rewards - rewards.mean(1, keepdim=True)
        if options.std_normalization:
            advantages /= rewards.std(1, keepdim=True) + 1e-6
        everyone = range(len(seen.replies))
        with torch.no_grad():
            old = [logprobs for logprobs, _ in self.scores(self.model, seen, everyone)]
            reference = [logprobs for logprobs, _ in self.scores(self.start, seen, everyone)]

        metrics = defaultdict(float)
        for part in torch.tensor(everyone).chunk(options.updates_per_step):
            terms = defaultdict(list)
            for n, scores in zip(part, self.scores(self.model, seen, part), strict=True):
                values = self.policy_terms(*scores, old[n], reference[n], advantages.flatten()[n])
                for name, value in values.items():
                    terms[name].append(value)
            for name, value in self.update(terms).items():
                metrics[name] += value / options.updates_per_step
        return metrics | rollout_metrics(seen.replies, rewards)

    def scores(self, model, seen, members):
        """For each member, its tokens' log-probs and the entropy over the whole vocabulary."""
        options = self.options
        replies = [seen.replies[n].tokens for n in members]
        prompts = [seen.rows[n // options.group_size].tokens for n in members]
        sequences = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        scores = []
        for logits, reply in zip(next_token_logits(model, sequences), replies, strict=True):
            logits = logits[-len(reply) :]
            kept = distribution(logits, options.temperature, options.top_k, options.top_p)
            whole = distribution(logits, options.temperature)
            scores.append((pick(kept, reply), -(whole.exp() * whole).sum(1)))
        return scores

    def policy_terms(self, logprobs, entropy, old, reference, advantage):
        options = self.options
        ratio = (logprobs - old).exp()
        plain = -ratio * advantage
        clipped = -ratio.clamp(1 - options.eps_clip, 1 + options.eps_clip_high) * advantage
        policy_loss = torch.maximum(plain, clipped)
        terms = {
            "train/loss": policy_loss - options.entropy_coef * entropy,
            "train/pg_loss": policy_loss,
            "train/pg_clipfrac": (clipped > plain).double(),
            "train/ppo_kl": old - logprobs,
            "train/entropy_loss": entropy,
            "train/train_rollout_logprob_abs_diff": torch.zeros_like(old),
            "rollout/log_probs": old,
        }
        if options.kl_loss_coef:
            kl = KL_ESTIMATORS[options.kl_loss_type](logprobs - reference)
            terms["train/loss"] = terms["train/loss"] + options.kl_loss_coef * kl
            terms |= {"train/kl_loss": kl, "rollout/ref_log_probs": reference}
        return terms


def rollout_metrics(replies, rewards):
    lengths = joined([len(reply.tokens)] for reply in replies)
    return {
        "rollout/raw_reward": rewards.mean().item(),
        "rollout/zero_std/ratio": (rewards.std(1) == 0).double().mean().item(),
        "rollout/truncated_ratio": sum(reply.truncated for reply in replies) / len(replies),
        "rollout/response_len/mean": lengths.mean().item(),
        "rollout/response_len/median": lengths.quantile(0.5).item(),
        "rollout/response_len/min": lengths.min().item(),
        "rollout/response_len/max": lengths.max().item(),
    }


def assert_matches_oracle(job, start):
    """Every step's metrics, and how far each weight has moved from the model `start`."""
    assert len(job.history) == job.options.steps
    trainer = Trainer(start, job.options)
    for steps_done, seen in enumerate(job.history):
        expected = trainer.step(steps_done, seen)
        actual = {name: seen.metrics[name] for name in expected}
        assert actual == pytest.approx(expected, **METRIC_TOLERANCE), f"step {steps_done + 1}"

    weights = job.saved()
    assert weights.keys() == dict(start.named_parameters()).keys()
    for name, before in start.named_parameters():
        after = trainer.model.get_parameter(name)
        travelled = (after - before).norm()
        rounding = torch.finfo(torch.float32).eps * after.norm()
        assert (weights[name] - after).norm() <= UPDATE_TOLERANCE * travelled + rounding, name
