"""Training in plain PyTorch on a transformers model, replaying the steps of a finished job."""

import copy
import math
from collections import defaultdict

import engine_formulas as formulas
import pytest
import torch
from engine_oracle import (
    distribution,
    joined,
    load_oracle,
    next_token_logits,
    pick,
    sequence_logprobs,
)

METRIC_TOLERANCE = {"rel": 1e-4, "abs": 1e-5}
UPDATE_TOLERANCE = 1e-3  # of the distance travelled, over several steps that feed each other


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


class Critic(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.model = copy.deepcopy(start.model)
        self.weight = torch.nn.Parameter(torch.zeros(start.config.hidden_size, dtype=start.dtype))
        self.bias = torch.nn.Parameter(torch.zeros(1, dtype=start.dtype))

    def forward(self, sample):
        tokens = torch.tensor([sample.prompt + sample.reply.tokens])
        hidden = self.model(input_ids=tokens, use_cache=False).last_hidden_state[0]
        values = (hidden @ self.weight + self.bias).double()
        return at_targets(sample, values[len(sample.prompt) - 1 : -1])


def at_targets(sample, values):
    return torch.as_tensor(values, dtype=torch.double)[torch.tensor(sample.loss_mask) > 0]


class Trainer:
    def __init__(self, start, options):
        self.start = start
        self.model = copy.deepcopy(start)
        self.options = options
        self.optimizer = make_optimizer(self.model, options)
        self.teacher = options.teacher and load_oracle(options.teacher, start.dtype)
        self.critic = Critic(start) if options.algorithm == "ppo" else None
        self.critic_optimizer = self.critic and make_optimizer(self.critic, options)

    def step(self, steps_done, seen):
        options = self.options
        rate = learning_rate(options, steps_done)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        for group in self.critic_optimizer.param_groups if self.critic else []:
            group["lr"] = rate * (options.critic_lr or options.lr) / options.lr
        if self.critic and steps_done < options.critic_warmup_steps:
            return self.policy_step(seen, policy_learns=False)
        take = self.supervised_step if options.algorithm == "sft" else self.policy_step
        return take(seen) | {"train/lr-pg_0": rate, "train/skipped": 0}

    def mean(self, per_sequence):
        if self.options.loss_mean == "sequence":
            return torch.stack([x.sum() / max(len(x), 1) for x in per_sequence]).mean()
        least = self.options.algorithm != "sft"  # slime counts an empty reply as one token
        return torch.cat(per_sequence).sum() / sum(max(len(x), least) for x in per_sequence)

    def update(self, terms, of_critic=False):
        """`terms` has, for each metric, each sequence's per-token values."""
        model, optimizer, loss, norm = self.model, self.optimizer, "loss", "grad_norm"
        if of_critic:
            model, optimizer = self.critic, self.critic_optimizer
            loss, norm = "value_loss", "critic-grad_norm"
        means = {name: self.mean(values) for name, values in terms.items()}
        optimizer.zero_grad()
        means[f"train/{loss}"].backward()
        limit = self.options.clip_grad or math.inf
        means[f"train/{norm}"] = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        return {name: value.item() for name, value in means.items()}

    def supervised_step(self, seen):
        logprobs = sequence_logprobs(self.model, [row.tokens for row in seen.rows])
        losses = [
            -values[torch.tensor(row.loss_mask[1:]) > 0] if row.loss_mask else -values
            for values, row in zip(logprobs, seen.rows, strict=True)
        ]
        return self.update({"train/loss": losses})

    def policy_step(self, seen, policy_learns=True):
        options = self.options
        with torch.no_grad():
            replies = self.as_replies(seen.samples)
            known = formulas.add_advantages(replies, options)

        metrics = defaultdict(float)
        for part in torch.arange(len(replies)).chunk(options.updates_per_step):
            samples, own = [seen.samples[n] for n in part], [replies[n] for n in part]
            found = {}
            if self.critic:
                values = [self.critic(sample) for sample in samples]
                found |= self.update(formulas.value_terms(own, values, options), of_critic=True)
            if policy_learns:
                scores = self.scores(self.model, samples)
                found |= self.update(formulas.policy_terms(own, scores, options))
            for name, value in found.items():
                metrics[name] += value / options.updates_per_step
        return metrics | known | rollout_metrics(seen, options.group_size)

    def as_replies(self, samples):
        def logprobs(model, **how):
            return [values for values, *_ in self.scores(model, samples, **how)]

        old, _, rows = zip(*self.scores(self.model, samples), strict=True)
        reference = logprobs(self.start)
        teacher = logprobs(self.teacher, filters=False) if self.teacher else old
        replies = []
        for n, sample in enumerate(samples):
            sampled = at_targets(sample, sample.reply.logprobs)
            reply = formulas.Reply(
                reward=sample.grade.reward,
                sampled=sampled,
                old=sampled if self.options.use_rollout_logprobs else old[n],
                reference=reference[n],
                teacher=teacher[n],
                teacher_weights=self.top_k_weights(sample) if self.options.distill_top_k else 1.0,
                values=self.critic(sample) if self.critic else None,
                sampled_rows=rows[n],
            )
            replies.append(reply)
        return replies

    def top_k_weights(self, sample):
        """1 over the top k's probability for a token among them, and 0 for any other."""
        (logits,) = next_token_logits(self.model, [sample.prompt + sample.reply.tokens])
        reply = torch.tensor(sample.reply.tokens)
        top = distribution(logits[-len(reply) :], self.options.temperature).topk(
            self.options.distill_top_k
        )
        is_among = (top.indices == reply.unsqueeze(1)).any(1)
        return at_targets(sample, is_among / top.values.exp().sum(1))

    def scores(self, model, samples, filters=True):
        """For each sample, its targets' log-probs, and the entropy and log-probs of all tokens."""
        options = self.options
        sequences = [sample.prompt + sample.reply.tokens for sample in samples]
        scores = []
        for logits, sample in zip(next_token_logits(model, sequences), samples, strict=True):
            reply = sample.reply.tokens
            logits = logits[-len(reply) :]
            kept = distribution(logits, options.temperature, options.top_k, options.top_p)
            whole = distribution(logits, options.temperature)
            logprobs = pick(kept if filters else whole, reply)
            entropy = -(whole.exp() * whole).sum(1)
            scores.append([at_targets(sample, x) for x in (logprobs, entropy, whole)])
        return scores


def rollout_metrics(seen, group_size):
    replies, rewards = seen.replies, joined([seen.rewards]).view(-1, group_size)
    lengths = joined([sum(sample.loss_mask)] for sample in seen.samples)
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
