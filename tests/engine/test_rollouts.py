"""Which replies a step trains on: filters, partial rollouts, sampling ahead, and the buffer."""

import json

import pytest
import torch
from engine_models import random_sequences
from engine_oracle import assert_same_bits
from engine_runs import Job, drop_checksums
from inphase._engine import InputError, Model, Row, export_checkpoint

PROMPTS = [Row(prompt) for prompt in random_sequences([3, 9, 2, 12, 4, 7, 5, 5, 8, 3, 6])]
GRPO = {"algorithm": "grpo", "batch_size": 2, "lr": 0.01, "max_new_tokens": 30}
PARTIAL = {"over_sampling": 6, "partial_rollout": True}
FILTERED = {"dynamic_filter": "odd rows"}


class Filtering(Job):
    def drop_reason(self, group, rewards):
        return "odd" if self.options.dynamic_filter and group.row % 2 else ""


@pytest.fixture
def start(zoo, device, tmp_path):
    def make(steps=4, out="run", name="llama", **options):
        return Filtering(zoo.folder(name), device, PROMPTS, tmp_path / out, steps, **GRPO | options)

    return make


def trained(job):
    """Each step's groups, as plain values."""
    return [
        [
            (group.id, [(s.reply.tokens, s.reply.logprobs, s.versions) for s in group.samples])
            for group in step.groups
        ]
        for step in job.history
    ]


def ages(job):
    return [
        steps_done - version
        for steps_done, step in enumerate(job.history)
        for sample in step.samples
        for version in sample.versions
    ]


@pytest.mark.parametrize(
    "options", [{}, {"over_sampling": 5}, PARTIAL, {"sample_ahead": 1}], ids=str
)
def test_a_filter_leaves_every_step_full_of_kept_groups(start, options):
    job = start(**FILTERED | options).finish()
    assert [[group.row % 2 for group in step.groups] for step in job.history] == [[0, 0]] * 4
    ids = [group.id for step in job.history for group in step.groups]
    assert len(set(ids)) == len(ids)
    assert sum(s.metrics.get("rollout/dynamic_filter/drop_odd", 0) for s in job.history) > 0


def test_a_filter_that_keeps_nothing_ends_the_run(start):
    job = start(**FILTERED, max_new_tokens=1)
    job.drop_reason = lambda group, rewards: "dull"
    with pytest.raises(InputError, match=r"dropped \d+ groups in one step and kept 0.*'dull'"):
        job.run()


def test_over_sampling_trains_on_the_first_groups_to_end(start):
    def length(group):
        return max(len(sample.reply.tokens) for sample in group.samples)

    (everything,) = start(1, "all", batch_size=8).finish().history
    (step,) = start(1, over_sampling=8).finish().history
    assert sorted(map(length, step.groups)) == sorted(map(length, everything.groups))[:2]
    assert step.metrics["rollout/discarded_groups"] == 6


def test_a_later_epoch_starts_the_rows_whose_replies_were_longest(zoo, device):
    class Ordered(Job):
        def submit(self, group):
            ended.append((group.row, max(len(sample.reply.tokens) for sample in group.samples)))
            super().submit(group)

    ended, count = [], len(PROMPTS)
    options = GRPO | {"batch_size": count, "max_sequences": 1, "stop_tokens": list(range(8))}
    Ordered(zoo.folder("llama"), device, PROMPTS, steps=2, **options).finish()
    longest = dict(ended[:count])
    assert [longest[row] for row, _ in ended[count:]] == sorted(longest.values(), reverse=True)
    assert [length for _, length in ended[:count]] != sorted(longest.values(), reverse=True)


def test_the_last_epochs_replies_are_drafts(zoo, device):
    """The weights stand still and sampling is greedy, so the replies come again."""
    options = GRPO | {"batch_size": len(PROMPTS), "lr": 1e-12, "top_k": 1}
    options |= {"speculate": "ngram", "draft_batch": 256, "stop_tokens": []}
    job = Job(zoo.folder("llama"), device, PROMPTS, steps=2, **options).finish()
    first, second = job.metric("rollout/spec_accept_length")
    assert (first < 2.5, second > 3.5) == (True, True), (first, second)


def test_partial_rollouts_lose_no_row(start):
    job = start(8, **PARTIAL).finish()
    taken = sum(len(step.indices) for step in job.history)
    assert taken == 8 * 2 + job.metric("rollout/buffered_groups")[-1]


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
def test_each_token_has_the_log_probability_of_its_version(start, zoo, device, tmp_path, name):
    job = start(name=name, save_every=1, **PARTIAL).finish()
    models = [zoo.load(name)]
    for step in (1, 2, 3):
        saved, out = job.out / "checkpoints" / f"step-{step:06}", str(tmp_path / str(step))
        export_checkpoint(str(saved), zoo.folder(name), out)
        models.append(Model(out, device, "float32"))
    samples = [sample for step in job.history for sample in step.samples]
    assert sum(len(set(sample.versions)) > 1 for sample in samples) >= 3
    for sample in samples:
        reply = sample.reply
        by_version = torch.tensor([m.logprobs([sample.prompt + reply.tokens])[0] for m in models])
        own = by_version[sample.versions, range(-len(reply.tokens), 0)]
        assert reply.logprobs == pytest.approx(own.tolist(), abs=1e-4)
        assert len(reply.tokens) <= GRPO["max_new_tokens"]


def test_a_carried_on_reply_keeps_the_routes_of_its_older_tokens(start):
    job = start(1, name="qwen3.5-moe", routing_replay=True, lr=0.1, **PARTIAL).finish()
    folder = job.out / "checkpoints" / "step-000001"
    arrays = (folder / "buffer.bin").read_bytes()
    begun = {
        (group["id"], member): sample["reply"]["routes"]
        for group in json.loads((folder / "buffer.json").read_text())["unfinished"]
        for member, sample in enumerate(group["samples"])
    }
    job = start(2, name="qwen3.5-moe", routing_replay=True, lr=0.1, **PARTIAL).finish()
    checked = 0
    for group in job.history[0].groups:
        for sample in group.samples:
            if len(set(sample.versions)) > 1:
                place = begun[group.id, sample.member]
                older = arrays[place["offset"] :][: place["bytes"]]
                routes = torch.tensor(sample.reply.routes, dtype=torch.int16).numpy().tobytes()
                checked += 0 < len(older) < len(routes)
                assert routes.startswith(older)
    assert checked


@pytest.mark.parametrize("ahead", [1, 2])
def test_sampling_ahead_keeps_the_order_of_rows_and_its_distance(start, ahead):
    job = start(5, sample_ahead=ahead).finish()
    assert [[g.row for g in step.groups] for step in job.history] == [
        [row, row + 1] for row in range(0, 10, 2)
    ]
    assert job.metric("rollout/staleness/max") == [min(step, ahead) for step in range(5)]
    assert job.metric("rollout/buffered_groups")[-1] == 0


@pytest.mark.parametrize("options", [{"max_staleness": 0}, {"max_staleness": 1, "sample_ahead": 1}])
def test_no_trained_token_is_staler_than_the_bound(start, options):
    bound, wide = options["max_staleness"], PARTIAL | {"over_sampling": 10}
    assert max(ages(start(6, "free", **wide | options | {"max_staleness": None}).finish())) > bound
    job = start(6, **wide | options).finish()
    assert max(ages(job)) == bound
    assert sum(job.metric("rollout/restarted_groups")) > 0


@pytest.mark.parametrize(
    "options",
    [
        PARTIAL | FILTERED,
        {"sample_ahead": 2, "correction": "clip"},
        {"algorithm": "ppo", "sample_ahead": 1, "critic_warmup_steps": 1},
        {"algorithm": "ppo", "lora_rank": 2, "lora_alpha": 2.0, "kl_coef": 0.1},
    ],
    ids=str,
)
def test_a_resumed_run_is_the_same_run(start, device, options):
    if device == "cuda":
        options = options | {"exact": True, "dtype": "bfloat16", "name": "wide-qwen3.5"}
    whole = start(5, "whole", **options).finish()
    first = start(5, **options)
    first.should_stop = lambda: first.engine.step == 2
    assert first.run() is False
    second = start(5, **options).finish()
    assert trained(first) + trained(second) == trained(whole)
    assert_same_bits(second.saved(), whole.saved())


def test_buffered_groups_of_another_size_are_sampled_anew(start):
    start(2, **PARTIAL).finish()
    job = start(3, group_size=4, **PARTIAL).finish()
    assert [len(group.samples) for group in job.history[0].groups] == [4, 4]
    assert job.metric("rollout/restarted_groups")[0] > 0


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("buffer.bin", lambda data: data[:-9], "buffer.json is corrupt"),
        ("buffer.json", lambda data: data.replace(b'"row"', b'"?"'), "buffer.json is corrupt"),
        ("buffer.json", lambda data: b'{"format_version": 3}', "has format version 3"),
        ("critic.json", lambda data: b"{}", "critic.json is corrupt"),
    ],
)
def test_damage_is_named_even_without_checksums(start, file, damage, message):
    path = start(1, algorithm="ppo", **PARTIAL).finish().out / "checkpoints/step-000001" / file
    drop_checksums(path.parent)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        start(2, algorithm="ppo", **PARTIAL)


@pytest.mark.gpu
def test_sampling_ahead_on_the_kernels_repeats_bit_for_bit(start):
    """Graphs are captured and replayed on one thread, while rewards are awaited on another."""
    options = {"name": "wide-qwen3.5", "dtype": "bfloat16", "exact": True, "sample_ahead": 1}
    first, second = (start(6, out, **options).finish() for out in ("first", "second"))
    assert trained(first) == trained(second)
    assert_same_bits(first.saved(), second.saved())
