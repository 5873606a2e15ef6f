"""The estimators and losses in float64, one reply at a time, as their papers write them."""

from collections import defaultdict
from dataclasses import dataclass, replace

import torch

KL_ESTIMATORS = {
    "k1": lambda gap: gap,
    "k2": lambda gap: gap**2 / 2,
    "k3": lambda gap: (-gap).exp() - 1 + gap,
    "low_var_kl": lambda gap: (-gap).exp() - 1 + gap,
}


@dataclass
class Reply:
    """Each tensor has a value for each target."""

    reward: float
    sampled: torch.Tensor
    old: torch.Tensor
    reference: torch.Tensor
    teacher: torch.Tensor
    teacher_weights: torch.Tensor | float
    values: torch.Tensor | None
    advantages: torch.Tensor | None = None
    returns: torch.Tensor | None = None
    sampled_rows: torch.Tensor | None = None  # the log-probability of every token, [targets, V]


def kl(gap, options, factor=1):
    estimate = KL_ESTIMATORS[options.kl_loss_type](gap) * factor
    return estimate.clamp(-10, 10) if options.kl_loss_type == "low_var_kl" else estimate


def discounted_sums(terms, rate):
    """For each t, the sum over k of rate^k * terms[t + k]."""
    places = torch.arange(len(terms), dtype=torch.double)
    return (rate ** (places[None] - places[:, None]).clamp_min(0)).triu() @ terms


def raw_advantages(reply, group, options):
    def penalty(of):
        return options.kl_coef * kl(of.old - of.reference, options)

    name, ones = options.algorithm, torch.ones_like(reply.old)
    rewards = torch.tensor([each.reward for each in group], dtype=torch.double)
    centred = reply.reward - rewards.mean() * options.reward_normalization
    if name in ("grpo", "gspo", "cispo"):
        divides = options.reward_normalization and options.std_normalization
        return ones * centred / (rewards.std() + 1e-6 if divides else 1)
    if name == "rloo":
        others = [each.reward - penalty(each).sum() for each in group if each is not reply]
        return ones * (reply.reward - penalty(reply).sum() - sum(others) / len(others))
    if name == "reinforce++-baseline":
        return centred - penalty(reply)
    if name == "distill":
        return ones * 0
    per_token = -penalty(reply)
    per_token[-1:] += reply.reward
    if name == "reinforce++":
        return discounted_sums(per_token, options.gamma)
    following = torch.cat([reply.values[1:], torch.zeros(1)])[: len(ones)]
    deltas = per_token + options.gamma * following - reply.values
    return discounted_sums(deltas, options.gamma * options.gae_lambda)


def add_advantages(replies, options):
    """Sets them, and returns the metrics that are known by then."""
    size = options.group_size
    for n, reply in enumerate(replies):
        reply.advantages = raw_advantages(reply, replies[n - n % size :][:size], options)
        reply.returns = reply.advantages + (0 if reply.values is None else reply.values)
        if options.teacher:
            reverse_kl = reply.teacher_weights * (reply.old - reply.teacher)
            reply.advantages = reply.advantages - options.distill_coef * reverse_kl
    if options.whiten_advantages:
        every = torch.cat([reply.advantages for reply in replies])
        for reply in replies:
            reply.advantages = (reply.advantages - every.mean()) / (every.var() + 1e-8).sqrt()

    def mean(of):
        return sum(of(each).sum().item() / max(len(each.old), 1) for each in replies) / len(replies)

    metrics = {
        "rollout/advantages": mean(lambda each: each.advantages),
        "rollout/returns": mean(lambda each: each.returns),
    }
    if options.teacher:
        metrics["train/opd_reverse_kl"] = mean(
            lambda each: each.teacher_weights * (each.old - each.teacher)
        )
    if options.algorithm == "ppo":
        metrics["rollout/values"] = mean(lambda each: each.values)
    return metrics


def value_terms(replies, values, options):
    terms = defaultdict(list)
    for reply, value in zip(replies, values, strict=True):
        limit = options.value_clip
        clipped = value.clamp(reply.values - limit, reply.values + limit)
        errors = torch.stack([value, clipped]) - reply.returns
        terms["train/value_loss"].append((errors**2).max(0).values)
        terms["train/value_clipfrac"].append((clipped != value).double())
    return terms


def importance(reply, level):
    gap = reply.old - reply.sampled
    pooled = {"token": gap, "sequence": gap.sum(), "geometric": gap.mean()}[level]
    return pooled.clamp(-20, 20).exp().expand_as(gap)


def bounded(weight, options):
    low, high = options.correction_low, options.correction_high
    return {
        "none": torch.ones_like(weight),
        "clip": weight.clamp(low, high),
        "mask": torch.where((low <= weight) & (weight <= high), weight, 0),
    }[options.correction]


def correction_factors(replies, options):
    factors = [bounded(importance(each, options.correction_level), options) for each in replies]
    if not options.correction_normalize:
        return factors
    by_token = options.correction_level == "token"
    mean = torch.cat([each if by_token else each[:1] for each in factors]).mean()
    return [each / mean for each in factors]


def is_kept(reply, options):
    kept = torch.ones_like(reply.old)
    if options.reject != "none":
        weight = importance(reply, options.reject)
        kept *= (options.reject_low <= weight) & (weight <= options.reject_high)
    return kept * (importance(reply, "token") >= options.veto_below).all()


def surrogate(reply, logprobs, options):
    """The loss of each token, and whether it is clipped."""
    advantages, gap = reply.advantages, logprobs - reply.old
    if options.pg_loss_type == "reinforce":
        return -advantages * logprobs, torch.zeros_like(gap)
    ratio = (gap.mean().expand_as(gap) if options.algorithm == "gspo" else gap).exp()
    clipped = ratio.clamp(1 - options.eps_clip, 1 + options.eps_clip_high)
    if options.algorithm == "cispo":
        return -clipped.detach() * advantages * logprobs, clipped != ratio
    gain = torch.minimum(ratio * advantages, clipped * advantages)
    is_clipped = clipped * advantages < ratio * advantages
    if options.eps_clip_c:
        floor = options.eps_clip_c * advantages
        gain = torch.where(advantages < 0, torch.maximum(gain, floor), gain)
    return -gain, is_clipped


def mean_score(reply, rows, options):
    """Its gradient is the weighted score's mean under q, summed over the whole vocabulary."""
    p, (head, tokens) = rows.detach().exp(), reply.sampled_rows.topk(options.score_centering_top_k)
    p_head, q_head = p.gather(1, tokens).sum(1, keepdim=True), head.exp().sum(1, keepdim=True)
    tail_ratio = (1 - q_head).clamp_min(1e-6) / (1 - p_head).clamp_min(1e-6)
    q = (p * tail_ratio).scatter(1, tokens, head.exp())
    dense = (q * bounded(p / q, options) * rows).sum(1)
    # The value that is logged leaves out a multiple of the entropy, whose gradient here is zero.
    return dense - (tail_ratio * bounded(1 / tail_ratio, options) * p * rows.detach()).sum(1)


def policy_terms(replies, scores, options):
    """For each metric, each reply's values."""
    terms = defaultdict(list)
    corrected = replies
    if options.pg_loss_type == "reinforce":
        corrected = [
            replace(x, old=now.detach()) for x, (now, *_) in zip(replies, scores, strict=True)
        ]
    factors = correction_factors(corrected, options)
    for reply, compared, (logprobs, entropy, rows), factor in zip(
        replies, corrected, scores, factors, strict=True
    ):
        loss, is_clipped = surrogate(reply, logprobs, options)
        kept = is_kept(compared, options)
        trainers = logprobs if options.use_rollout_logprobs else reply.old
        own = {
            "train/pg_clipfrac": is_clipped.double(),
            "train/ppo_kl": reply.old - logprobs,
            "train/entropy_loss": entropy,
            "train/train_rollout_logprob_abs_diff": (trainers - reply.sampled).abs(),
            "rollout/log_probs": reply.old,
        }
        if options.correction != "none":
            weight = importance(compared, options.correction_level)
            is_outside = (weight < options.correction_low) | (weight > options.correction_high)
            own |= {"train/tis": weight, "train/tis_abs": (weight - 1).abs()}
            own |= {"train/tis_clipfrac": is_outside.double(), "train/rejected_ratio": 1 - kept}
            own["train/ois"] = (logprobs - reply.old).exp()
        if options.opsm_delta is not None:
            has_drifted = (reply.old - logprobs).mean() > options.opsm_delta
            own["train/opsm_clipfrac"] = ((reply.advantages < 0) & has_drifted).double()
            loss = loss * (1 - own["train/opsm_clipfrac"])
        own["train/pg_loss"] = loss * factor * kept
        if options.score_centering:
            own["train/sc_correction"] = mean_score(reply, rows, options)
            own["train/pg_loss"] = (
                own["train/pg_loss"] + reply.advantages * own["train/sc_correction"]
            )
        own["train/loss"] = own["train/pg_loss"] - options.entropy_coef * entropy * kept
        if options.kl_loss_coef:
            ratio = (logprobs - reply.old).exp() if options.unbiased_kl else 1
            own["train/kl_loss"] = kl(logprobs - reply.reference, options, ratio) * kept
            own["train/loss"] = own["train/loss"] + options.kl_loss_coef * own["train/kl_loss"]
            own["rollout/ref_log_probs"] = reply.reference
        for name, values in own.items():
            terms[name].append(values)
    return terms
