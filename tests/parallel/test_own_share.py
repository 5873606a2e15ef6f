"""A rank holds and exchanges its own replies, and only a few bytes for each of the others."""

import runpy
import shutil
from pathlib import Path

import pytest
from edge_support import read_metrics, read_replies
from parallel_checks import assert_same_training, parse_layout
from parallel_ranks import train

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/host_share.py"))


def test_what_more_ranks_add_does_not_grow_with_their_tokens():
    """Gathering the step would take 8 bytes a token, or 8 KB for each rank of the longer run."""

    def growth(tokens):
        share = BENCHMARK["Share"](groups=2, group_size=4, prompt_tokens=tokens, reply_tokens=8)
        few, many = (BENCHMARK["on_threads"](ranks, share) for ranks in (4, 12))
        return {name: (many[name] - few[name]) / 8 for name in ("heap_bytes", "host_bytes")}

    short, long = growth(8), growth(1024)
    assert max(short["host_bytes"], long["host_bytes"]) < 2000
    assert long["heap_bytes"] < 2000


def reversed_buffer(args, rollout_id, buffer, count):
    return [buffer.pop() for _ in range(min(count, len(buffer)))]


def drop_every_third(args, groups):
    for group in groups:
        for sample in group:
            sample.remove_sample = sample.index % 3 == 0


def by_place(args, samples):
    return [s.reward for s in samples], [s.reward - n / 9 for n, s in enumerate(samples)]


def across_samples(args, data):
    """Each value depends on its token's and on the whole step's."""
    total = sum((x * w).sum() for x, w in zip(data["log_probs"], data["weights"], strict=True))
    pairs = zip(data["rewards"], data["rollout_log_probs"], strict=True)
    data["advantages"] = [reward + (x - total) / 4 for reward, x in pairs]


def squared_mean(args, batch, logits, reducer):
    firsts = [
        x[0] * len(tokens) for x, tokens in zip(logits.log_probs, batch["tokens"], strict=True)
    ]
    return (sum(firsts) / 500) ** 2, {"rows": len(firsts)}


STEP_HOOKS = {
    "sample_hook": drop_every_third,
    "post_process_hook": by_place,
    "advantage_hook": across_samples,
}


@pytest.mark.parametrize(
    ("layout", "job", "changes"),
    [
        ("dp2+tp2", "hybrid grpo", STEP_HOOKS),
        ("dp3+cp2", "hybrid grpo", STEP_HOOKS),
        ("dp2+cp2", "hybrid", {"loss_hook": squared_mean}),
        ("dp3", "hybrid", {"loss_mean": "sequence"}),
        # Some ranks have no sample of a minibatch, or none at all.
        ("dp4", "hybrid grpo gspo stale", {"batch_size": 1}),
        ("dp4+fsdp", "hybrid grpo ppo hooks", {"batch_size": 1}),
        ("dp4", "hybrid grpo rloo", {"batch_size": 1}),
        # In the second epoch, drafts come from the replica that sampled the row in the first.
        ("dp3", "hybrid grpo", {"batch_size": 14, "shuffle": True, "speculate": "ngram"}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else value,
)
@pytest.mark.mostly_slow(quick=1)
def test_hooks_and_records_see_what_one_device_has(jobs, layout, job, changes, tmp_path):
    options = jobs.options(job) | {"eval_data": None} | changes
    if "speculate" in changes:
        options |= {"draft_batch": 64}
    ranks, flags = parse_layout(layout)
    alone, spread = tmp_path / "alone", tmp_path / "spread"
    train(1, options | {"out": alone})
    train(ranks, options | flags | {"out": spread})
    assert_same_training(spread, alone, steps=(1, 2, 3))
    if "grpo" in job:
        for actual, expected in zip(read_replies(spread, 3), read_replies(alone, 3), strict=True):
            replies = zip(actual.pop("replies"), expected.pop("replies"), strict=True)
            for reply, wanted in replies:
                assert reply.pop("advantage") == pytest.approx(wanted.pop("advantage"), abs=1e-4)
                assert reply == wanted
            assert actual == expected


@pytest.mark.parametrize(("first", "second"), [("dp3", "dp2+tp2"), ("dp1", "dp3"), ("dp2", "dp1")])
@pytest.mark.slow
def test_a_buffer_moves_whole_to_another_layout(jobs, first, second, tmp_path):
    """Groups that were sampled ahead are saved by their holders, and trained on after resuming."""
    options = jobs.options("hybrid grpo stale") | {"eval_data": None, "out": tmp_path / "spread"}
    train(1, options | {"out": tmp_path / "alone"})
    ranks, flags = parse_layout(first)
    train(ranks, options | flags)
    for step in (2, 3):
        shutil.rmtree(tmp_path / f"spread/checkpoints/step-{step:06}")
    ranks, flags = parse_layout(second)
    train(ranks, options | flags)
    assert read_metrics(tmp_path / "spread")[1]["rollout/staleness/max"] == 1
    assert_same_training(tmp_path / "spread", tmp_path / "alone", steps=(2, 3))


@pytest.mark.slow
def test_unfinished_replies_follow_their_group_to_another_replica(jobs, tmp_path):
    """Without updates, a reply is whole only if all its tokens have their own log-probabilities."""
    options = jobs.options("qwen3-moe grpo replay") | {"out": tmp_path, "lr": 0, "eval_data": None}
    options |= {"batch_size": 3, "over_sampling": 9, "partial_rollout": True, "steps": 4}
    steps = train(3, options | {"buffer_hook": reversed_buffer})
    assert max(step["train/train_rollout_logprob_abs_diff"] for step in steps) < 1e-4
    replies = [
        r for n in (2, 3, 4) for group in read_replies(tmp_path, n) for r in group["replies"]
    ]
    assert any(len(reply["versions"]) > 1 for reply in replies)
